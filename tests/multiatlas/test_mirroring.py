"""Sides in label names, mirrored atlases, and both sides from the atlases of one."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.multiatlas.both_sides import segment_both_sides
from fusion_engine.multiatlas.library_file import read_library, write_library
from fusion_engine.multiatlas.mirroring import add_mirrored_atlases, find_mirror_pairs, infer_mirror_pairs
from fusion_engine.multiatlas.sides import pair_sides
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.multiatlas.training import segment_held_out
from tests.support.cohorts import FAST_OPTIONS, generate_frame
from tests.support.symmetric import GRID, LEFT, LEGEND, MIDLINE, RIGHT, generate_head

HEADS = [generate_head(seed) for seed in range(3)]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("Left hippocampus", "right Hippocampus"),
        ("LeftParotid", "RightParotid"),
        ("Parotid_L", "Parotid_R"),
        ("EyeL", "EyeR"),
        ("ctx-lh-insula", "ctx-rh-insula"),
        ("Left LOrG lateral orbital gyrus", "Right LOrG lateral orbital gyrus"),
        ("Left-Lateral-Ventricle", "Right-Lateral-Ventricle"),
    ],
)
def test_names_pair_the_sides(left, right):
    assert pair_sides({7: right, 8: "Liver", 9: left}) == [(9, 7)]


@pytest.mark.parametrize(
    "names", [("Left ventricle", "Right ventricle"), ("Left eye", "Right lens"), ("Left eye", "Eye_L", "Right eye")]
)
def test_heart_chambers_and_ambiguous_names_are_not_paired(names):
    assert not pair_sides(dict(enumerate(names)))


def test_mirrored_atlas_keeps_left_label_and_landmark_on_the_left():
    landmarks = {"left ear": np.array([80.0, 1, 2]), "right ear": np.array([3.0, 4, 5])}
    original, mirrored = add_mirrored_atlases([replace(HEADS[0], landmarks=landmarks)], ((LEFT, RIGHT),))
    assert np.array_equal(mirrored.image.voxels, original.image.voxels[..., ::-1])
    assert np.array_equal(mirrored.labels.indices == LEFT, original.labels.indices[..., ::-1] == RIGHT)
    assert mirrored.landmarks["left ear"].tolist() == [-3, 4, 5]
    assert mirrored.subject == original.subject == "head0"


def swap_header_axes(scan):
    grid = Grid(GRID.shape, GRID.affine[[1, 0, 2, 3]])
    return replace(scan, channels=(replace(scan.image, grid=grid),), labels=replace(scan.labels, grid=grid))


def test_only_symmetric_atlases_are_mirrored():
    assert find_mirror_pairs(HEADS, LEGEND.names) == ((LEFT, RIGHT),)
    assert find_mirror_pairs(HEADS, {}) is None
    assert find_mirror_pairs([generate_head(0, midline_x=28)], LEGEND.names) is None
    assert find_mirror_pairs(list(map(swap_header_axes, HEADS)), LEGEND.names) is None


@pytest.mark.parametrize(("values", "expected"), [((1, 2, 3), ((1, 2),)), ((MIDLINE,), ()), ((LEFT,), None)])
def test_symmetry_is_inferred_without_names_but_not_from_one_round_organ(values, expected):
    assert infer_mirror_pairs([generate_head(seed, values) for seed in range(3)]) == expected


def test_heart_is_not_symmetric():
    assert infer_mirror_pairs([generate_frame(0)]) is None


def test_saved_library_is_mirrored_and_validation_omits_own_mirror_image(tmp_path):
    write_library(tmp_path / "library", StoredLibrary.from_atlases(HEADS, FAST_OPTIONS, LEGEND))
    library = read_library(tmp_path / "library").build_library()
    assert library.legend == LEGEND
    assert sorted(segment_held_out(library, HEADS, [1, 2, 3], [1]).transforms[1]) == [0, 2, 3, 5]
    assert library.exclude_target([HEADS[1]]).excluded_indices == {1, 4}


def segment_with_one_side(value, target, box=(slice(None),) * 3):
    atlases = [generate_head(seed, (value,)) for seed in range(3)]
    atlases = [replace(scan, channels=(scan.image.crop(box),), labels=scan.labels.crop(box)) for scan in atlases]
    library = StoredLibrary.from_atlases(atlases, FAST_OPTIONS, LEGEND).build_library()
    return segment_both_sides(library, [target], library.align_target([target]))


@pytest.mark.parametrize(("value", "x_range"), [(LEFT, slice(None)), (RIGHT, slice(None)), (LEFT, slice(26, 39))])
def test_atlases_of_one_side_find_and_name_both(value, x_range):
    head = generate_head(7, (LEFT, RIGHT))
    flipped = Grid(GRID.shape, GRID.affine @ np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 43], [0, 0, 0, 1]]))
    target = replace(head, channels=(Image(head.image.voxels[..., ::-1].copy(), flipped),), labels=None)
    result = segment_with_one_side(value, target, (slice(None), slice(None), x_range))
    labels = result.get_labels()[..., ::-1].copy()
    assert (compute_label_dice(labels, head.labels.indices, 3)[1:] > 0.75).all()
    assert [(row.label, row.name) for row in result.structures] == [(LEFT, "Gland_L"), (RIGHT, "Gland_R")]
    assert np.allclose(sum(map(result.get_probability, range(3))), 1, atol=1e-5)


def test_image_of_one_side_gets_one_structure_and_is_suspect():
    box = (slice(None), slice(None), slice(22, 44))
    target = replace(HEADS[0], channels=(generate_head(7).image.crop(box),), labels=None)
    result = segment_with_one_side(LEFT, target, box)
    assert np.unique(result.get_labels()).tolist() == [0, LEFT]
    assert result.status == "suspect" and "only one side" in result.message
