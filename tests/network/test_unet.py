from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.network.loss import compute_loss_gradient, compute_softmax
from fusion_engine.network.patches import NetworkExample
from fusion_engine.network.prediction import predict_probabilities
from fusion_engine.network.training import train_fold_networks
from fusion_engine.network.unet import UNet, UNetLayout
from fusion_engine.runtime.pool import use_thread_budget
from tests.oracles import network as oracle


@pytest.mark.kernel
@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize(
    "channel_count, label_count, size", [(1, 2, (1, 16, 96)), (5, 9, (1, 32, 112)), (3, 5, (8, 16, 56))]
)
def test_logits_and_gradients_match_oracle(channel_count, label_count, size, is_partial):
    rng = np.random.default_rng(0)
    network = UNet.create_untrained(UNetLayout.get_default(size[0] == 1), channel_count, label_count, rng)
    images = rng.normal(size=(2, channel_count, *size)).astype(np.float32)
    truth = compute_softmax(3 * rng.normal(size=(2, label_count, *size))).astype(np.float32)
    truth[..., :20] = 0  # masked
    annotated = np.ones((2, label_count), bool)
    annotated[0, 1::2] = not is_partial
    truth[~annotated] = 0
    logits, oracle_inputs = network.compute_logits(images, tape := []), (network.layout.block, label_count, images)
    np.testing.assert_allclose(
        logits, oracle.compute_logits(network.weights, network.biases, *oracle_inputs), atol=1e-4
    )

    gradients, layer_count = (
        network.compute_gradients(tape, compute_loss_gradient(compute_softmax(logits), truth, annotated)),
        len(network.weights),
    )
    directions = [np.sign(array) * rng.random(array.shape) / abs(array).sum() for array in gradients]

    def compute_loss(step):
        perturbed = [a + step * b for a, b in zip(network.weights + network.biases, directions)]
        return oracle.compute_loss(
            oracle.compute_logits(perturbed[:layer_count], perturbed[layer_count:], *oracle_inputs), truth, annotated
        )

    expected = sum((a * b).sum() for a, b in zip(gradients, directions))
    assert (compute_loss(1e-9) - compute_loss(-1e-9)) / 2e-9 == pytest.approx(expected, rel=1e-3)


def train_network(examples, step_count):
    """Train one network on all `examples`, which belong to no fold."""
    return train_fold_networks([examples[0], *examples], [0] + [-1] * len(examples), step_count)[0]


def make_rod_frame(seed, slicewise=True, length=3):
    """Return an example of a bright rod, with a prior that is shifted sideways."""
    rng = np.random.default_rng(seed)
    y, x = np.indices((60, 70)) - rng.integers(25, 35, (2, 1, 1))
    rod = np.broadcast_to(np.hypot(y, x) < rng.uniform(12, 18), (length, 60, 70))
    image = (rod + rng.normal(0, 0.1, rod.shape)).astype(np.float32)
    prior = np.roll(rod, rng.integers(5, 9) * (-1) ** seed, axis=2).astype(np.float32)
    return NetworkExample(image[None], np.stack([1 - prior, prior]), np.eye(3), slicewise, rod.astype(np.uint8))


@pytest.mark.parametrize(("slicewise", "length"), [(True, 3), (False, 101)])  # the volume needs two slabs
def test_trained_network_corrects_shifted_prior(slicewise, length):
    *training, held_out = (make_rod_frame(seed, slicewise, length) for seed in range(5))
    predicted = predict_probabilities([train_network(training, step_count=50)], held_out)
    error_counts = [(array.argmax(axis=0) != held_out.labels).sum() for array in (predicted, held_out.prior)]
    assert error_counts[0] < error_counts[1] / 4


def test_network_learns_from_examples_that_annotate_one_label_on_one_slice():
    def make_example(seed):
        example = make_rod_frame(seed)
        labels = example.labels * np.uint8(1 + (np.arange(60) >= 30))[:, None]
        images = example.images + np.float32(labels == 2)
        return replace(example, images=images / 2, labels=labels, prior=np.full((3, *labels.shape), np.float32(1 / 3)))

    def hide_labels(example, label):
        known = np.broadcast_to(np.arange(3)[:, None, None] == 1, example.labels.shape)
        labels = example.labels * ((example.labels == label) & known)
        return replace(example, labels=labels, known=known, annotated=np.isin(range(3), (0, label)))

    network = train_network([hide_labels(make_example(seed), 1 + seed % 2) for seed in range(4)], step_count=30)
    held_out = make_example(4)
    predicted = predict_probabilities([network], held_out)
    assert all(predicted[label][held_out.labels == label].mean() > 0.8 for label in range(3))


def test_training_is_independent_of_thread_count():
    networks = []
    for threads in (1, 3):
        with use_thread_budget(threads):
            networks.append(train_network([make_rod_frame(0)], step_count=3))
    assert all(map(np.array_equal, networks[0].weights, networks[1].weights))


@pytest.mark.parametrize("shared_fraction", [0.0, 0.5])
def test_fold_network_does_not_depend_on_its_own_fold(shared_fraction):
    examples = [make_rod_frame(seed) for seed in range(4)]
    original, changed = (
        train_fold_networks(frames, range(4), 4, shared_fraction)
        for frames in (examples, [*examples[:3], make_rod_frame(9)])
    )
    is_equal = [np.array_equal(a.weights[0], b.weights[0]) for a, b in zip(original, changed)]
    assert is_equal == [False, False, False, True]
