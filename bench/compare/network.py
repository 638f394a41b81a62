"""The network against PyTorch.

Both programs run the corrector's default U-Net with the same float32 weights on the same random inputs. A training
step is the forward pass, the loss (cross-entropy and soft Dice) and the backward pass of one shard of a batch,
without an optimiser. A prediction is the forward pass of one slice or volume, with and without its prior. Times are
the minimum of several calls, in CPU time on one thread. The run fails unless the logits and all gradients agree.

PyTorch is conda-forge's CPU build, which convolves with oneDNN. Each row gives its fastest mode among channels
last, channels first and, for prediction, a TorchScript graph frozen by `optimize_for_inference`. It flushes
subnormal numbers, its allocator retains freed memory, and it skips the output channels that only pad our last layer.
`torch.compile` and reduced precision are not measured.
"""

from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness import PEER_DIRECTORY, Context, ResultRow, compare_times, measure_cpu_time, run_process
from fusion_engine.network.loss import compute_loss_gradient, compute_softmax
from fusion_engine.network.patches import count_input_channels
from fusion_engine.network.unet import Tape, UNet, UNetLayout

_PEER_COMMAND = PEER_DIRECTORY / "pytorch" / "bin" / "python", "-P", Path(__file__).parents[1] / "peers/pytorch_unet.py"
# Without these, glibc unmaps each large tensor, and page faults count towards PyTorch's time.
_PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_REPEATS = 10
# Bounds on the relative L2 error. Rounding switches a few ReLUs, which changes the gradients more than the logits.
_LOGIT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 2e-2


class Case(NamedTuple):
    """The inputs of one network. Shapes are (item, z, y, x)."""

    name: str
    label_count: int
    training_shape: tuple[int, int, int, int]
    prediction_shape: tuple[int, int, int, int]

    @property
    def is_slicewise(self) -> bool:
        return self.training_shape[1] == 1


# The sizes of a heart and of a hippocampus.
_CASES = [Case("2D", 4, (4, 1, 96, 96), (2, 1, 160, 160)), Case("3D", 3, (2, 24, 24, 48), (2, 48, 48, 64))]


def run_benchmark(context: Context) -> list[ResultRow]:
    return [row for case in _CASES for row in _compare_case(case, context.work_directory)]


def _compare_case(case: Case, work_directory: Path) -> list[ResultRow]:
    rng, channel_count = np.random.default_rng(0), count_input_channels(1, case.label_count, case.is_slicewise)
    network = UNet.create_untrained(UNetLayout.get_default(case.is_slicewise), channel_count, case.label_count, rng)
    for bias in network.biases:
        bias[:] = rng.normal(0, 0.1, len(bias))  # nonzero, so that the comparison covers the biases
    images, frame = (
        rng.standard_normal((shape[0], channel_count, *shape[1:]), np.float32)
        for shape in (case.training_shape, case.prediction_shape)
    )
    truth = np.eye(case.label_count, dtype=np.float32)[rng.integers(case.label_count, size=case.training_shape)]
    truth, annotated = np.moveaxis(truth, -1, 1).copy(), np.ones((len(images), case.label_count), bool)

    def run_step() -> list[np.ndarray]:
        tape: Tape = []
        probabilities = compute_softmax(network.compute_logits(images, tape))
        return network.compute_gradients(tape, compute_loss_gradient(probabilities, truth, annotated))

    step_seconds, gradients = measure_cpu_time(run_step, _REPEATS)
    prediction_seconds, logits = measure_cpu_time(lambda: network.compute_logits(frame), _REPEATS)
    inputs = {"training_images": images, "truth": truth, "prediction_images": frame}
    peer = _run_peer(network, inputs, work_directory)
    logit_error = _compute_relative_error(logits, peer["logits"])
    gradient_error = max(
        _compute_relative_error(gradient, peer[f"gradient_{index}"])
        for index, gradient in enumerate(_convert_parameters(network, gradients).values())
    )
    if not (logit_error < _LOGIT_TOLERANCE and gradient_error < _GRADIENT_TOLERANCE):
        raise RuntimeError(f"{case.name}: relative errors of {logit_error} (logits) and {gradient_error} (gradients)")

    def compare_task(title: str, key: str, shape: tuple[int, ...], seconds: float) -> ResultRow:
        measure = f"{case.name}: {title}, {shape[0]} items of {'x'.join(map(str, shape[:0:-1]))}"
        peer_name = f"PyTorch {peer['version']}, {peer[f'{key}_mode']}"
        return compare_times(measure, seconds, float(peer[f"{key}_seconds"]), peer_name)

    return [
        compare_task("a training step", "step", case.training_shape, step_seconds),
        compare_task("a prediction", "prediction", case.prediction_shape, prediction_seconds),
        ResultRow(f"{case.name}: relative difference, logits / gradients", f"{logit_error:.0e} / {gradient_error:.0e}"),
    ]


def _run_peer(network: UNet, inputs: dict[str, np.ndarray], work_directory: Path) -> dict[str, np.ndarray]:
    """Run PyTorch with the parameters of `network` on the (item, channel, z, y, x) `inputs`, and return its output."""
    input_path, output_path = work_directory / "input.npz", work_directory / "output.npz"
    tensors = {name: array[:, :, 0] if array.shape[2] == 1 else array for name, array in inputs.items()}
    parameters = _convert_parameters(network, network.weights + network.biases)
    np.savez(input_path, layer_count=len(network.weights), repeats=_REPEATS, **tensors, **parameters)
    run_process(*_PEER_COMMAND, input_path, output_path, env=_PEER_ENVIRONMENT)
    with np.load(output_path) as output:
        return dict(output)


def _convert_parameters(network: UNet, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Convert `arrays`, shaped like `network.weights + network.biases`, to PyTorch's layout and order."""
    layer_count, block, converted = len(network.weights), network.layout.block, {}
    kernel_shape = [3 for side in block if side > 1]
    for index, (weights, bias) in enumerate(zip(arrays[:layer_count], arrays[layer_count:], strict=True)):
        output_count = prod(block) * network.label_count if index == layer_count - 1 else len(bias)
        kernels = weights.reshape(*kernel_shape, *weights.shape[2:])[..., :output_count]
        converted[f"weights_{index}"] = np.moveaxis(kernels, (-1, -2), (0, 1)).copy()
        converted[f"biases_{index}"] = bias[:output_count]
    return converted


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected))
