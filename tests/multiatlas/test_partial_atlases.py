"""Unknown labels are not background in initialisation, selection, registration or refinement."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.jobs.synthetic_data import generate_heart
from fusion_engine.multiatlas.library import Library, segment_target
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.registration.label_completion import complete_labels
from fusion_engine.registration.motion import propagate_atlases
from fusion_engine.registration.partial_labels import find_known_mask
from fusion_engine.registration.settings import RegistrationSettings
from tests.registration.test_pipeline import VOLUME, make_phantom

HEARTS = [generate_heart(seed) for seed in range(7)]
VOLUMES = [make_phantom(VOLUME, seed) for seed in range(7)]


def restrict_to_region(scan, region):
    mask = np.zeros(scan.grid.shape, bool)
    mask[region] = True
    return replace(scan, mask=mask, labels=replace(scan.labels, indices=scan.labels.indices * mask))


def restrict_to_label(scan, value):
    indices = scan.labels.indices * (scan.labels.indices == value)
    return replace(scan, annotated_values=(value,), labels=replace(scan.labels, indices=indices))


def restrict_to_half(scan, index):
    middle = scan.grid.shape[0] // 2
    return restrict_to_region(scan, np.s_[middle:] if index % 2 else np.s_[:middle])


RESTRICTIONS = {
    "every_other_slice": lambda scan, _: restrict_to_region(scan, np.s_[::2]),
    "every_fourth_slice": lambda scan, index: restrict_to_region(scan, np.s_[index % 4 :: 4]),
    "one_slab": restrict_to_half,
    "one_label": lambda scan, index: restrict_to_label(scan, index % 3 + 1),
}


def register_target(target, atlases, **settings):
    segmenter = Segmenter(atlases)
    return segmenter.register_atlases(target, segmenter.align_target([target]), RegistrationSettings(**settings))


def compute_min_dice(registered):
    labels = registered.fuse_labels(FusionSettings("mv")).get_labels()
    return compute_label_dice(labels.indices, registered.target.labels.indices, 4)[1:].min()


@pytest.mark.parametrize("cohort", [HEARTS, VOLUMES], ids=["stacks", "volumes"])
@pytest.mark.parametrize("name", RESTRICTIONS)
def test_partial_atlases_work_together(cohort, name):
    target, *atlases = cohort
    registered = register_target(target, [RESTRICTIONS[name](atlas, index) for index, atlas in enumerate(atlases)])
    assert compute_min_dice(registered) > 0.8
    problem = registered.problem
    if name == "one_label":
        assert problem.known is None
        assert [np.unique(labels).tolist() for labels in problem.labels] == [
            np.flatnonzero(row).tolist() for row in problem.annotated
        ]
    elif name == "every_other_slice":  # a labelled slice is always adjacent
        assert problem.known is None
    else:
        assert problem.annotated is None and not problem.labels[~problem.known].any()


@pytest.mark.parametrize("name", ["one_slab", "one_label"])
def test_completion_recovers_whole_anatomy(name):
    partial = [RESTRICTIONS[name](atlas, index) for index, atlas in enumerate(HEARTS[:6])]
    for completed, truth in zip(complete_labels(partial, RegistrationSettings()), HEARTS):
        assert compute_label_dice(np.sign(completed.labels.indices), np.sign(truth.labels.indices), 2)[1] > 0.75


def test_mask_around_labels_changes_nothing():
    target, *atlases = VOLUMES[:3]
    masked = [restrict_to_region(atlas, np.s_[3:-3, 3:-3, 3:-3]) for atlas in atlases]
    expected, warped = (register_target(target, scans).warped for scans in (atlases, masked))
    np.testing.assert_array_equal(warped.images, expected.images)
    np.testing.assert_array_equal(warped.labels, expected.labels)


def test_selection_includes_dissimilar_atlas_with_missing_label():
    target = HEARTS[0]
    atlases = [restrict_to_label(target, 3), restrict_to_label(target, 3), restrict_to_label(target, 2)]
    atlases.append(restrict_to_label(HEARTS[1], 1))
    for count in (1, 3):
        assert register_target(target, atlases, method="affine", atlas_count=count).problem.annotated.any(axis=0).all()


def test_other_phase_supplies_missing_label():
    atlases = [replace(restrict_to_label(scan, 3), phase="ED") for scan in HEARTS[1:3]]
    atlases += [replace(restrict_to_label(HEARTS[3], 3), phase="ES"), replace(HEARTS[4], phase="ES")]
    registered = register_target(replace(HEARTS[0], phase="ED"), atlases, method="affine")
    assert sorted(registered.warped.selected) == [0, 1, 3]


def test_known_mask_moves_with_propagated_atlases():
    source, *atlases = HEARTS[:3]
    warped = register_target(source, [restrict_to_region(a, np.s_[..., :56]) for a in atlases], method="affine").warped
    frame = replace(source, channels=(replace(source.image, voxels=np.roll(source.image.voxels, 3, axis=2)),))
    known = propagate_atlases(warped, source, frame).known
    assert known.sum() > warped.known.sum() + known[..., 0].size


def test_known_mask_excludes_fill_beside_labels_but_not_erased_background():
    scan = VOLUMES[0]
    organ, fill = scan.labels.indices > 0, np.indices(VOLUME.shape)[2] > 30
    assert find_known_mask(replace(scan, mask=organ)) is organ
    stripped = replace(scan.image, voxels=scan.image.voxels * organ)
    assert find_known_mask(replace(scan, channels=(stripped,), mask=organ)) is None
    cut = replace(restrict_to_region(scan, ~fill), mask=None, channels=(replace(scan.image, fill=fill),))
    np.testing.assert_array_equal(find_known_mask(cut), ~fill)


@pytest.mark.parametrize(("region", "expected"), [(np.s_[:4], "suspect"), (np.s_[::2], "ok")])
def test_structure_beyond_all_masks_is_suspect(region, expected):
    target, *atlases = HEARTS[:4]
    segmenter = Segmenter([restrict_to_region(atlas, region) for atlas in atlases])
    library = Library(segmenter, {"method": "mv", "refine": False, "graph_cut": True})
    result = segment_target(library, [target], segmenter.align_target([target]))
    assert result.status == expected
    assert ("beyond the masks of all atlases" in result.message) == (expected == "suspect")
