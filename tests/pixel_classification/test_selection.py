from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.api.estimator_classifier import PixelClassifier
from fusion_engine.boosting.example import Example
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.jobs.train import describe_scores
from fusion_engine.pixel_classification import selection, validation
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.pixel_classification.unet.model import NetworkModel
from fusion_engine.pixel_classification.validation import hold_out_labels
from tests.pixel_classification.samples import compute_jaccard, create_blobs, fit_model

SHAPE = 32, 32


@pytest.fixture
def short_validation(monkeypatch):
    """Let 100 steps validate, most of them before the augmentation is chosen."""
    monkeypatch.setattr(selection, "_MIN_VALIDATED_STEPS", 1)
    monkeypatch.setattr(selection, "_AUGMENTATION_ROUND", 0.7)
    monkeypatch.setattr(selection, "_LEARNER_ROUND", 0.8)


def create_example(seed, shape, labelled_fraction=1.0):
    """Return an example whose intensities number its pixels, from 10**6 × `seed`."""
    labels, mask = create_blobs(seed, shape)[1], np.random.default_rng(seed).random(shape) < labelled_fraction
    numbers = 10**6 * seed + np.arange(labels.size).reshape(1, *shape)
    return Example(numbers, labels, None if mask.all() else mask)


def list_labelled_pixels(examples):
    return np.concatenate([e.channels[0][... if e.mask is None else e.mask].ravel() for e in examples])


@pytest.mark.parametrize("labelled_fraction", [1.0, 0.05])
@pytest.mark.parametrize(("count", "shape"), [(1, (1, 60, 90)), (2, (1, 90, 60)), (1, (16, 30, 30)), (8, (1, 40, 40))])
def test_holdout_partitions_the_labelled_pixels(count, shape, labelled_fraction):
    examples = [create_example(seed, shape, labelled_fraction) for seed in range(count)]
    holdout = hold_out_labels(examples, 2)
    training, held_out = map(list_labelled_pixels, (holdout.training, holdout.regions))
    assert np.array_equal(np.sort(np.r_[training, held_out]), list_labelled_pixels(examples))
    assert 0.15 < len(held_out) / (len(training) + len(held_out)) < 0.35
    assert len(holdout.training) == (6 if count == 8 else count)


def test_holdout_keeps_a_label_that_one_image_has():
    examples = [create_example(seed, (1, 40, 40)) for seed in range(4)]
    examples[3].labels[0, :3, :3] = 2
    assert sum(example.count_labels(3)[2] for example in hold_out_labels(examples, 3).training) == 9


def test_nothing_is_held_out_if_each_part_has_one_label():
    labels = np.zeros((1, 40, 40), np.uint8)
    labels[0, 2:5, 2:5] = 1
    assert hold_out_labels([Example(labels[None], labels)], 2) is None


def test_large_regions_are_cropped_around_their_labels(monkeypatch):
    monkeypatch.setattr(validation, "_MAX_PIXELS", 400)
    example = create_example(0, (1, 200, 100))
    mask = np.zeros((1, 200, 100), bool)
    mask[:, :, 70:] = True
    (region,) = hold_out_labels([replace(example, mask=mask)], 2).regions
    assert region.mask.size == region.mask.sum() == 400


def test_holdout_score_is_the_jaccard_index_of_the_held_out_image():
    images, labels = zip(*map(create_blobs, range(4)))
    model = fit_model(list(images[:3]), list(labels[:3]))
    holdout = hold_out_labels([Example(a[None, None], b[None]) for a, b in zip(images, labels)], 2)
    expected = compute_jaccard(model.predict(images[3]), labels[3])
    assert holdout.compute_jaccard(model.model_.learner)[1] == pytest.approx(expected)


def test_validation_chooses_absolute_intensities_where_they_carry_the_label(short_validation):
    labels = [create_blobs(seed, SHAPE)[1] * (1 + seed % 2) for seed in range(8)]
    labels[6:] = labels[7], labels[6]  # the held-out images, 3 and 7, then have one label each
    images = [np.random.default_rng(0).normal(0, 0.05, SHAPE) * a.max() + a for a in labels]
    model = PixelClassifier(training_steps=100, augment=None).fit(images, labels)
    assert (model.settings_.normalise, model.settings_.jitter) == (False, False)
    assert model.score(images, labels) > 0.8
    assert "expected IoU 0." in describe_scores(model.model_)


def test_validation_drops_augmentation_where_orientation_carries_the_label(short_validation):
    masks = [create_blobs(seed, SHAPE)[1] for seed in range(4)]
    labels = [(np.roll(mask, 3, axis=0) > mask).astype(np.uint8) for mask in masks]  # below each blob
    model = PixelClassifier(training_steps=100).fit([mask.astype(np.float32) for mask in masks], labels)
    assert (model.settings_.augment, model.settings_.normalise) == (False, True)


@pytest.mark.parametrize(("step_count", "trees", "is_network"), [(5, 30, False), (100, 1, True)])
def test_validation_chooses_the_better_learner(step_count, trees, is_network, short_validation, monkeypatch):
    monkeypatch.setattr(selection, "_count_steps", lambda *_: step_count)
    examples = [Example(a[None, None], b[None]) for a, b in (create_blobs(seed, SHAPE, 25) for seed in range(4))]
    boost = BoostSettings(method="kb", trees=trees, samples=1000, step=1, neighbours=(), features=trees > 1)
    settings = TrainingSettings(normalise=True, augment=True)
    learner, scores = selection.train_learner(examples, np.arange(2), settings, boost)
    assert isinstance(learner, NetworkModel) == is_network
    assert scores[1] > 0.6


@pytest.mark.parametrize(("is_sparse", "expected"), [(False, False), (True, True)])
def test_a_tie_goes_to_the_network_unless_the_labels_are_scribbles(is_sparse, expected):
    assert selection._is_boosting_better(0.9, 0.9, is_sparse) == expected


@pytest.mark.parametrize(("network_score", "expected"), [(0.82, True), (0.84, False)])
def test_for_objects_the_network_must_win_clearly(network_score, expected):
    assert selection._is_boosting_better(0.8, network_score, is_sparse=False, has_objects=True) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(2, True), (1, True), (4, True), (2, False)]),
        ({"step": 2, "neighbours": [1]}, [(2, True)]),
        ({"slicewise": False}, [(2, False), (1, False), (4, False)]),
    ],
)
def test_candidates_respect_the_given_settings(options, expected):
    examples = [Example(np.broadcast_to(0, (1, 30, 400, 400)))]
    grids = selection._list_grids(examples, TrainingSettings(**options), BoostSettings(step=2, neighbours=(1,)))
    assert [(grid.step, grid.slicewise) for grid in grids] == expected


def test_2d_images_get_no_3d_network():
    examples, settings = [Example(np.zeros((1, 1, 40, 40)))], TrainingSettings(slicewise=False)
    assert [grid.slicewise for grid in selection._list_grids(examples, settings, BoostSettings(step=1))] == [True]
