"""Hot loops against the hardware limits.

Three microbenchmarks measure the core's peak throughput in the same run: float32 multiply-adds and
small-integer multiply-adds, both in registers, and unaligned vector reads from a 256 KiB buffer, which fits
in the L2 cache as a tile of features does. The fusion loops are timed inside `pbaf` and `svmaf` with default
settings, on synthetic slices with 40 atlases. Each time is the minimum of several runs, in CPU time on one
thread. The throughput counts only the work named in the table but all of the loop's time, so selection and
bookkeeping lower the fraction of the limit.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from bench.harness import Context, format_table, measure_cpu_time
from fusion_engine.boosting.maps.buffer import FeatureBuffer
from fusion_engine.boosting.maps.compiled import GROUP
from fusion_engine.boosting.maps.program import Program
from fusion_engine.boosting.maps.steps import Filters
from fusion_engine.boosting.training.filters import build_square_taps
from fusion_engine.fusion import patch_vote
from fusion_engine.fusion.features import classifier, preselection, tile
from fusion_engine.fusion.methods import fuse_labels
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.kernels._jit import inline_kernel, kernel
from fusion_engine.kernels._simd import LANES, load, reduce_sum, splat, store
from fusion_engine.kernels.features.candidates import Candidates
from fusion_engine.kernels.features.distances import compute_feature_distances
from fusion_engine.kernels.features.gram import add_dots, fill_gram
from fusion_engine.kernels.features.patch_vote import vote_gaussian
from fusion_engine.kernels.features.preselect import Buffers, Plan, preselect_candidates
from fusion_engine.kernels.features.scaling import Features
from fusion_engine.kernels.features.svm import classify_queries
from fusion_engine.kernels.features.vectors import PACKED_DTYPE
from fusion_engine.kernels.network.winograd import POINT_COUNT, TILE_SIDE
from fusion_engine.network.layers import convolve_layer
from fusion_engine.runtime.buffers import allocate_aligned
from tests.oracles.phantoms import THICK, make_phantom

FLOATS, READS = "float32 multiply-adds", "bytes read"
INTEGERS = f"{np.dtype(PACKED_DTYPE)} multiply-adds"
_VALUES_PER_LANE = 4 // np.dtype(PACKED_DTYPE).itemsize
_WIDE_LANES = 4 * LANES  # three accumulators of this width saturate the arithmetic units
_REPEATS = 5


class Loop(NamedTuple):
    """A hot loop, the work that is counted, and its measured throughput."""

    name: str
    description: str
    unit: str
    rate: float  # units per second


def run_benchmark(context: Context) -> str:
    limits = _measure_limits()
    rows = [
        [name, description, f"{rate / 1e9:.0f} G {unit}", f"{rate / limits[unit]:.0%}"]
        for name, description, unit, rate in (*_measure_fusion_loops(), _measure_filters(), _measure_convolution())
    ]
    peaks = [[unit, f"{rate / 1e9:.0f} G"] for unit, rate in limits.items()]
    return "\n\n".join(
        [
            format_table([f"Limit, with {LANES} float32 lanes", "Per second"], peaks),
            format_table(["Loop", "Work counted", "Per second", "Fraction of the limit"], rows),
        ]
    )


@kernel
def _multiply_floats(values: np.ndarray, rounds: int) -> None:
    a, b, c = (
        load(values, 0, _WIDE_LANES),
        load(values, _WIDE_LANES, _WIDE_LANES),
        load(values, 2 * _WIDE_LANES, _WIDE_LANES),
    )
    for _ in range(rounds):
        a, b, c = a * a + 0.25, b * b + 0.25, c * c + 0.25
    store(values, 0, a + b + c)


@kernel
def _multiply_integers(values: np.ndarray, rounds: int) -> None:
    """Multiply four fixed vectors by three changing scalars, as a matrix product does."""
    zero = splat(np.int32(0), LANES)
    fixed = (
        load(values, 0, LANES), load(values, 1, LANES),
        load(values, 2, LANES), load(values, 3, LANES),
    )  # fmt: skip
    a = b = c = (zero, zero, zero, zero)
    for n in range(rounds):
        a = _add_four_dots(a, fixed, splat(values[n & 63], LANES))
        b = _add_four_dots(b, fixed, splat(values[(n & 63) + 1], LANES))
        c = _add_four_dots(c, fixed, splat(values[(n & 63) + 2], LANES))
    for n in range(4):
        store(values, n * LANES, a[n] ^ b[n] ^ c[n])


@inline_kernel
def _add_four_dots(sums: Any, fixed: Any, other: Any) -> Any:
    return (
        add_dots(sums[0], fixed[0], other), add_dots(sums[1], fixed[1], other),
        add_dots(sums[2], fixed[2], other), add_dots(sums[3], fixed[3], other),
    )  # fmt: skip


@kernel
def _read_vectors(values: np.ndarray, rounds: int) -> int:
    total = splat(np.int32(0), _WIDE_LANES)
    for _ in range(rounds):
        for index in range(2, len(values) - _WIDE_LANES, _WIDE_LANES):
            total += load(values, index, _WIDE_LANES)
    return reduce_sum(total)


def _measure_rate(work: float, call: Callable[[], object]) -> float:
    return work / measure_cpu_time(call, _REPEATS)[0]


def _measure_limits() -> dict[str, float]:
    rounds, buffer = 10**7, allocate_aligned((1 << 16,), np.int32)
    buffer.fill(1)
    floats = np.zeros(3 * _WIDE_LANES, np.float32)
    return {
        FLOATS: _measure_rate(3 * _WIDE_LANES * rounds, partial(_multiply_floats, floats, rounds)),
        INTEGERS: _measure_rate(
            3 * _WIDE_LANES * _VALUES_PER_LANE * rounds, partial(_multiply_integers, buffer, rounds)
        ),
        READS: _measure_rate(buffer.nbytes * 10**4, partial(_read_vectors, buffer, 10**4)),
    }


def _measure_kernel_rate(method: str, module: ModuleType, work: Callable[..., float], *kernels: Any) -> float:
    """Return the best throughput of `kernels`, as `module` calls them while fusing with `method`.

    `work` computes the amount of work from the arguments of the first kernel.
    """
    names = [function.__name__ for function in kernels]
    problem = make_phantom((1, 64, 64), THICK, 40)[0]

    def time_kernel(name: str, original: Callable[..., Any], *arguments: Any) -> Any:
        seconds, result = measure_cpu_time(partial(original, *arguments))
        calls.append((seconds, work(*arguments) if name == names[0] else 0))
        return result

    wrappers = {name: partial(time_kernel, name, getattr(module, name)) for name in names}
    rates = []
    for _ in range(_REPEATS):
        calls: list[tuple[float, float]] = []
        with patch.multiple(module, **wrappers):
            fuse_labels(problem, FusionSettings(method))
        seconds, total_work = np.sum(calls, axis=0)
        rates.append(total_work / seconds)
    return max(rates)


def _count_preselection_operations(plan: Plan, buffers: Buffers, centers, *rest) -> float:
    width = len(buffers.columns)
    columns = width + np.minimum(np.diff(centers), width).sum()
    return (2 * len(plan.patch_rows) * columns + width * len(centers)) * plan.total_count


def _count_feature_bytes(features: Features, targets, candidates: Candidates, points, *rest) -> float:
    return 2 * 2 * len(features.gains) * candidates.counts[points].sum()


def _count_vote_operations(candidates: Candidates, *rest) -> float:
    return 20 * candidates.counts[candidates.majority_fractions < 1].sum()


def _count_gram_products(vectors, length, units, samples, first_row, *rest) -> float:
    return (len(units) - (first_row or samples / 2)) * samples * length * _VALUES_PER_LANE


def _measure_fusion_loops() -> list[Loop]:
    return [
        Loop(
            "MSD pre-selection",
            "Per candidate: 2 for each pixel of a new patch column, and 7 to add the columns",
            FLOATS,
            _measure_kernel_rate("pbaf", preselection, _count_preselection_operations, preselect_candidates),
        ),
        Loop(
            "Feature evaluation",
            "Per kept candidate: 512 bytes of features, once for their range and once to compare",
            READS,
            _measure_kernel_rate("pbaf", tile, _count_feature_bytes, compute_feature_distances),
        ),
        Loop(
            "The kernel vote",
            "Per kept candidate: 20, of which the exponential takes 14",
            FLOATS,
            _measure_kernel_rate("pbaf", patch_vote, _count_vote_operations, vote_gaussian),
        ),
        Loop(
            "Control-point SVMs",
            "Per pair of candidates: 260. The time includes the solver's",
            INTEGERS,
            _measure_kernel_rate("svmaf", classifier, _count_gram_products, fill_gram, classify_queries),
        ),
    ]


def _measure_filters() -> Loop:
    buffer = FeatureBuffer((1, 512, 512), 8, 16)
    buffer.maps[...] = np.random.default_rng(0).integers(0, 256, buffer.maps.shape)
    filters = Filters(build_square_taps([0], 3, 2), np.full((50, GROUP), 1 / 49, np.float32))
    rate = _measure_rate(512**2 * 49 * GROUP, partial(Program([(2, filters)]).run_steps, buffer))
    return Loop("Boosting's filters", "Per pixel of 512×512: four 7×7 kernels", FLOATS, rate)


def _measure_convolution() -> Loop:
    shape = items, _, height, width, channels = 4, 1, 74, 74, 32
    x = allocate_aligned(shape, np.float32)
    x.fill(1)
    weights = np.ones((3, 3, channels, channels), np.float32)
    work = math.prod([items, height - 2, width - 2, channels, channels, POINT_COUNT]) // TILE_SIDE**2
    rate = _measure_rate(work, partial(convolve_layer, x, weights, weights[0, 0, 0], 0.0))
    return Loop("The network's convolution", "Per 4×4 tile of 4×72×72: Winograd's 36×32×32", FLOATS, rate)
