"""The predicted Dice, the causes that make a target suspect, and the status of each structure."""

import json
from dataclasses import replace
from operator import attrgetter
from unittest.mock import Mock

import numpy as np
import pytest

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.probabilities import Probabilities, Votes
from fusion_engine.imaging.conversion import invalidate_fill
from fusion_engine.imaging.masks import dilate_mask
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.jobs.synthetic_data import STRUCTURES, generate_heart
from fusion_engine.multiatlas.agreement import IndependentWarps
from fusion_engine.multiatlas.leave_one_out import HeldOutAtlas, hold_out_atlases
from fusion_engine.multiatlas.library import Library, segment_target
from fusion_engine.multiatlas.plausibility import Anatomy, compute_size_ratios, is_label_map
from fusion_engine.multiatlas.quality import Calibration, Evidence, QualityMetrics
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.multiatlas.status import FrameAssessment
from fusion_engine.multiatlas.structures import assess_structures
from fusion_engine.runtime.pool import use_thread_budget

ATLASES, REFERENCE = [generate_heart(seed) for seed in range(5)], generate_heart(11)
TARGET = replace(REFERENCE, labels=None)
CENTER_Z, CENTER_Y, CENTER_X = np.argwhere(REFERENCE.labels.indices).mean(axis=0).astype(int).tolist()


@pytest.fixture(scope="module")
def library():
    return replace(Library.from_atlases(ATLASES, {}), legend=LabelLegend(dict(enumerate(STRUCTURES, 1))))


def segment_scan(library, scan, **options):
    library = replace(library, options=options)
    return segment_target(library, [scan], library.align_target([scan]))


def make_scan(voxels, grid=TARGET.grid):
    return replace(TARGET, channels=(invalidate_fill(Image(np.ascontiguousarray(voxels, np.float32), grid)),))


def crop_target(*box):
    box = (*box, *[slice(None)] * (3 - len(box)))
    return make_scan(TARGET.image.voxels[box], TARGET.grid.crop(box))


def zero_region(array, region):
    zeroed = array.copy()
    zeroed[region] = 0
    return zeroed


@pytest.mark.parametrize(
    "options", [{}, {"method": "mv"}, {"refine": False}, {"registration": "affine"}, {"atlas_count": 1}], ids=str
)
def test_predicted_dice_follows_true_dice_with_any_settings(library, options):
    result = segment_scan(library, TARGET, **options)
    true_dice = compute_label_dice(result.get_labels(), REFERENCE.labels.indices, 4)[1:]
    assert result.columns["predicted_dice"] == pytest.approx(true_dice.mean(), abs=0.05)
    assert [item.predicted_dice for item in result.structures] == pytest.approx(true_dice, abs=0.1)


def test_good_result_and_its_structures_are_ok(library):
    result = segment_scan(library, TARGET)
    assert (result.status, result.message) == ("ok", "")
    assert [(item.label, item.name, item.status) for item in result.structures] == [
        (value, name, "ok") for value, name in enumerate(STRUCTURES, 1)
    ]
    expected_volumes = np.bincount(result.get_labels().ravel())[1:] * TARGET.grid.voxel_volume / 1000
    assert [item.volume_ml for item in result.structures] == pytest.approx(expected_volumes, 1e-5)


@pytest.mark.parametrize("atlas_count", [1, 2, 3])
def test_dice_is_predicted_from_three_atlases(atlas_count):
    result = segment_scan(Library.from_atlases(ATLASES[:atlas_count], {}), TARGET)
    assert ("predicted_dice" in result.columns) == (atlas_count == 3)
    assert {item.predicted_dice is not None for item in result.structures} == {atlas_count == 3}


@pytest.mark.parametrize(("typical_dice", "is_predicted"), [(0.9, False), (0.0, True)], ids=["current", "format 3"])
def test_only_earlier_libraries_predict_dice_from_two_atlases(typical_dice, is_predicted):
    calibration = Calibration((0.0,), (1.0,), typical_dice=(typical_dice,))
    result = segment_scan(replace(Library.from_atlases(ATLASES[:2], {}), calibration=calibration), TARGET)
    assert ("predicted_dice" in result.columns) == is_predicted


def test_one_failed_held_out_atlas_does_not_make_a_good_target_suspect(monkeypatch):
    compute_dice = HeldOutAtlas.compute_dice
    monkeypatch.setattr(
        HeldOutAtlas, "compute_dice", lambda held, result: compute_dice(held, result) * (held.index > 0)
    )
    result = segment_scan(Library.from_atlases(ATLASES[:3], {}), TARGET)
    assert result.status == "ok" and result.columns["predicted_dice"] > 0.9


def test_prediction_is_independent_of_threads_and_earlier_targets(library):
    segment_scan(library, replace(generate_heart(12), labels=None))
    with use_thread_budget(1):
        expected = segment_scan(library, TARGET)
    with use_thread_budget(3):
        assert segment_scan(Library.from_atlases(ATLASES, {}), TARGET).columns == expected.columns


FAULTS = {
    "cropped in plane": ("cut off by the field of view", lambda: crop_target(np.s_[:], np.s_[:CENTER_Y])),
    "missing slices": ("cut off by the field of view", lambda: crop_target(np.s_[:3])),
    "half masked": (
        "cut off by the mask",
        lambda: replace(TARGET, mask=zero_region(np.ones(TARGET.grid.shape, bool), np.s_[..., CENTER_X:])),
    ),
    "blank slice": ("cut off by blank slices", lambda: make_scan(zero_region(TARGET.image.voxels, CENTER_Z))),
    "blank end": ("cut off by blank slices", lambda: make_scan(zero_region(TARGET.image.voxels, np.s_[3:]))),
    "doubled spacing": (
        "implausible size",
        lambda: make_scan(TARGET.image.voxels, Grid.from_spacing(TARGET.grid.shape, (20, 3.2, 3.2))),
    ),
    "label map": ("looks like a label map", lambda: make_scan(REFERENCE.labels.indices)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_input_is_suspect_and_first_reason_names_cause(library, fault):
    expected_cause, make_target = FAULTS[fault]
    result = segment_scan(library, make_target(), refine=False)
    assert result.status == "suspect"
    assert expected_cause in result.message.split(";")[0]
    assert ("myocardium" in result.message) == expected_cause.startswith("cut off")
    assert expected_cause in result.structures[1].message


def test_target_of_another_contrast_uses_no_learned_part(library):
    voxels = TARGET.image.voxels
    target = make_scan(np.abs(voxels - 0.45 * voxels.max()))
    trained = replace(library, corrector=Mock(), calibration=Calibration(min_dice=0.999))
    result = segment_scan(trained, target)
    assert not trained.corrector.mock_calls
    assert (result.columns, result.message) == attrgetter("columns", "message")(segment_scan(library, target))


def test_mask_around_anatomy_cuts_nothing(library):
    mask = dilate_mask(REFERENCE.labels.indices > 0, (1, 8, 8))
    assert "cut off" not in segment_scan(library, replace(TARGET, mask=mask)).message


def test_refined_atlases_are_registered_again(library):
    alignment, settings = library.align_target([TARGET]), library.settings.registration
    refined = library.segmenter.register_atlases(TARGET, alignment, replace(settings, refine=True))
    predicted = refined.fuse_labels(library.settings.fusion).probabilities.label_indices
    inflated, independent = (
        IndependentWarps.from_frame(library.segmenter, refined, alignment, replace(settings, refine=refine))
        for refine in (False, True)
    )
    assert independent.estimate_errors(predicted).mean() > inflated.estimate_errors(predicted).mean()


def test_errors_count_only_annotated_voxels_and_labels():
    predicted = np.array([[[1, 1, 2, 2, 3, 3]]], np.uint8)
    labels = np.array([[[[1, 1, 0, 0, 0, 0]]], [[[1, 0, 2, 2, 0, 0]]]], np.uint8)
    known = np.ones(labels.shape, bool)
    known[1, ..., 1] = False
    annotated = np.array([[1, 1, 0, 0], [1, 1, 1, 0]], bool)
    errors = IndependentWarps(labels, known, annotated, 1, 2, 1.0).estimate_errors(predicted)
    assert np.array_equal(errors, [0, 0, np.nan], equal_nan=True)


def test_held_out_atlas_is_segmented_without_its_fold(library):
    held_out = hold_out_atlases(library.segmenter, ATLASES, [0, 0, 1, 2, 3], max_count=2)
    assert [(item.index, list(item.alignment.transforms)) for item in held_out] == [(0, [2, 3, 4]), (4, [0, 1, 2, 3])]
    frames = [atlas.register_atlases(library.segmenter, library.settings.registration) for atlas in held_out]
    results = [frame.fuse_labels(library.settings.fusion) for frame in frames]
    dice = np.array([[atlas.compute_dice(result)] for atlas, result in zip(held_out, results)])
    assert dice.shape == (2, 1, 3)
    assert 0.8 < dice.min() <= dice.max() < 1


@pytest.mark.parametrize("informative_index", [0, 1])
def test_calibration_selects_informative_evidence_and_round_trips(informative_index):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.02, 0.2, (30, 2, 3))
    true_dice = 1 - errors[:, informative_index] * [1, 1.5, 2]
    true_dice[::2, 0] = np.nan
    evidence = [Evidence(*frame_errors) for frame_errors in errors]
    calibration = Calibration.from_held_out(evidence, true_dice, [0.2] * 30)
    assert np.nanmax(np.abs([calibration.predict_dice(item) for item in evidence] - true_dice)) < 0.03
    assert calibration.typical_dice == pytest.approx(np.nanmedian(true_dice, axis=0), abs=0.03)
    assert Calibration.from_dict(json.loads(json.dumps(calibration.to_dict()))) == calibration


def assess_labels(label_dice):
    """Assess equal cubes, one per label, whose typical Dice is 0.8."""
    count = len(label_dice)
    labels = np.pad(np.arange(1, count + 1, dtype=np.uint8).repeat(125).reshape(-1, 5, 5), 2)
    grid, box = Grid.from_spacing(labels.shape), tuple(slice(0, size) for size in labels.shape)
    metrics = QualityMetrics(np.ones(count), 1.0)
    result = Segmentation(Probabilities(labels, Votes.from_chunks([])), box, grid, np.arange(count + 1), metrics)
    frame = make_scan(np.random.default_rng(0).random(labels.shape), grid)
    atlas = Anatomy.from_labels(labels, grid, count + 1, [])
    item = FrameAssessment(frame, result, [atlas], Calibration(typical_dice=(0.8,)), 1 - np.array(label_dice))
    return assess_structures([item], LabelLegend({1: "brainstem"}), [])


@pytest.mark.parametrize(("label_count", "is_suspect"), [(5, True), (140, False)])
def test_one_poor_structure_makes_target_suspect_only_among_few(label_count, is_suspect):
    reasons, structures = assess_labels([0.34] + [0.8] * (label_count - 1))
    assert [item.status for item in structures] == ["suspect"] + ["ok"] * (label_count - 1)
    assert reasons == ["brainstem (predicted Dice 0.34, typically 0.80)"] * is_suspect


def test_size_is_judged_by_spread_of_atlases():
    atlas_volumes = np.array([[100, 30, 0, 5, np.nan], [105, 100, 5, 5, np.nan], [95, 330, 5, 5, np.nan]] * 3)
    ratios = compute_size_ratios(np.array([300, 300, 0, 0, 7]), atlas_volumes, 2.5)
    assert ratios == pytest.approx([3, np.nan, np.nan, 0, np.nan], abs=0.01, nan_ok=True)


def test_quantized_or_upsampled_scan_is_no_label_map():
    voxels = TARGET.image.voxels
    assert is_label_map(REFERENCE.labels.indices, 4)
    assert not is_label_map(np.rint(voxels / voxels.max() * 31), 4)
    assert not is_label_map(np.rint(voxels / voxels.max() * 255).repeat(4, axis=2), 4)
