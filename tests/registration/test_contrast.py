from dataclasses import replace
from operator import attrgetter
from unittest.mock import Mock

import numpy as np
import pytest

from fusion_engine.core.geometry import Grid
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.imaging.intensity_window import apply_ct_window, has_hounsfield_units, invert_ct_window
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.multiatlas.library import Library, segment_target
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.registration.contrast import SAME_CONTRAST
from fusion_engine.registration.initialization.model import MIN_INITIALIZATION_SCORE
from fusion_engine.registration.settings import RegistrationSettings
from tests.registration.test_pipeline import STACK, make_cohort, make_phantom, replace_voxels

HOUNSFIELD = np.array([-1000.0, -80, 40, 700])
SMALL_VOLUME = Grid.from_spacing((28, 28, 30), (2.5, 2.5, 2.5))


def segment_scan(segmenter, target, settings=None):
    """Return the alignment and the mean Dice of `target`."""
    alignment = segmenter.align_target([target])
    frame = segmenter.register_atlases(target, alignment, settings or RegistrationSettings())
    labels = frame.fuse_labels(FusionSettings()).get_labels().indices
    return alignment, compute_label_dice(labels, target.labels.indices, 4)[1:].mean()


@pytest.fixture(scope="module", params=[STACK, SMALL_VOLUME], ids=["stack", "volume"])
def cohort(request):
    target, atlases = make_cohort(request.param)
    segmenter = Segmenter(atlases)
    return segmenter, target, *segment_scan(segmenter, target)


def test_target_of_same_contrast_is_not_converted(cohort):
    _, _, alignment, dice = cohort
    assert alignment.contrast is SAME_CONTRAST and dice > 0.9


def test_inverted_target_is_negated_and_exported_in_its_own_intensities(cohort):
    segmenter, target, _, expected_dice = cohort
    inverted = replace_voxels(target, 5 - target.image.voxels)
    alignment, dice = segment_scan(segmenter, inverted)
    assert alignment.contrast.is_inverted and dice == pytest.approx(expected_dice, abs=0.005)
    warped = segmenter.register_atlases(inverted, alignment, RegistrationSettings(), full_grid=True).warped
    assert np.abs(warped.images[:, 0] - inverted.image.voxels).mean() < 0.05


def test_atlases_are_converted_to_permuted_contrast(cohort):
    segmenter, target, _, expected_dice = cohort
    alignment, dice = segment_scan(segmenter, make_phantom(target.grid, 0, np.array([0.2, 1.0, 0.5, 0.75])))
    assert alignment.contrast.atlas_set and dice > expected_dice - 0.03


def test_no_contrast_makes_noise_resemble_atlases(cohort):
    segmenter, target, _, _ = cohort
    noise = replace_voxels(target, np.random.default_rng(0).random(target.grid.shape))
    alignment = segmenter.align_target([noise])
    assert alignment.contrast is SAME_CONTRAST and alignment.score < MIN_INITIALIZATION_SCORE


def make_ct(seed):
    return make_phantom(SMALL_VOLUME, seed, HOUNSFIELD, deformation=2, noise=10)


def test_hounsfield_units_are_detected_by_air_and_soft_tissue():
    ct = make_ct(0)
    voxels = ct.image.voxels
    assert has_hounsfield_units(ct.image)
    for other in (voxels + 1024, voxels / 1000, -voxels, voxels - 500 * (voxels > -500)):
        assert not has_hounsfield_units(replace(ct.image, voxels=other))


def test_ct_window_is_invertible():
    ct = make_ct(0)
    voxels = apply_ct_window(ct).image.voxels
    assert np.ptp(voxels) < np.ptp(ct.image.voxels) / 2
    invert_ct_window(voxels)
    np.testing.assert_allclose(voxels, ct.image.voxels, atol=0.01)


def test_ct_atlases_keep_their_units_unless_target_has_others():
    settings = RegistrationSettings(hounsfield=True)
    segmenter = Segmenter([make_ct(seed) for seed in (1, 2, 3)], settings)
    enhanced = make_phantom(SMALL_VOLUME, 0, HOUNSFIELD + 90 * (HOUNSFIELD == 40), deformation=2, noise=10)
    for target, expected in ((enhanced, 40), (replace_voxels(enhanced, enhanced.image.voxels + 1024), 1154)):
        warped = segmenter.register_atlases(target, segmenter.align_target([target]), settings, full_grid=True).warped
        assert np.median(warped.images[:, 0][warped.labels == 2]) == pytest.approx(expected, abs=30)


def test_corrector_of_windowed_ct_is_not_applied_to_other_units(caplog):
    corrector, ct = Mock(correct_frame=Mock(side_effect=attrgetter("probabilities"))), make_ct(0)
    library = Library.from_atlases([make_ct(1), make_ct(2)], {"hounsfield": True, "registration": "affine"})
    for target in (ct, replace_voxels(ct, ct.image.voxels + 1024)):
        segment_target(replace(library, corrector=corrector), [target], library.align_target([target]))
        assert corrector.correct_frame.call_count == 1
    assert "not in Hounsfield units" in caplog.text
