from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.core.geometry import Grid
from fusion_engine.multiatlas import choices
from fusion_engine.multiatlas.choices import choose_settings
from fusion_engine.multiatlas.library_file import read_library, write_library
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.runtime.pool import use_thread_budget
from tests.registration.test_contrast import make_ct
from tests.registration.test_pipeline import make_phantom
from tests.support.cohorts import generate_frame

THICK = Grid.from_spacing((13, 28, 30), (5.5, 2.5, 2.5))


def make_atlases(count, grid=THICK):
    return [make_phantom(grid, seed, deformation=2, noise=0.1) for seed in range(count)]


def shift_slices(atlas, seed):
    """Move each slice in plane by its own offset, as breathing between slices does."""
    offsets = np.random.default_rng(seed).integers(-3, 4, (THICK.shape[0], 2))

    def shift_array(array):
        return np.stack([np.roll(plane, offset, (0, 1)) for plane, offset in zip(array, offsets)])

    image = replace(atlas.image, voxels=shift_array(atlas.image.voxels))
    return replace(atlas, channels=(image,), labels=replace(atlas.labels, indices=shift_array(atlas.labels.indices)))


def test_validation_overrules_voxel_spacing_for_misaligned_slices():
    grid = Grid.from_spacing(THICK.shape, (4.5, 2.5, 2.5))
    atlases = [shift_slices(atlas, seed) for seed, atlas in enumerate(make_atlases(5, grid))]
    assert choose_settings(atlases[:4], {}).options["slicewise"] is False  # too few to validate
    with use_thread_budget(2):
        assert choose_settings(atlases, {}).options["slicewise"] is True


def test_cardiac_stacks_keep_defaults_without_validation(monkeypatch):
    monkeypatch.delattr(choices, "hold_out_atlases")
    assert choose_settings([generate_frame(seed) for seed in range(5)], {}) == ({}, False)


@pytest.mark.parametrize("pixel_size", [0.98, 1.02])
def test_many_thick_slices_are_registered_in_3d_on_both_sides_of_ratio(pixel_size):
    atlases = make_atlases(2, Grid.from_spacing((40, 50, 56), (2 * 2.5, 2 * pixel_size, 2 * pixel_size)))
    tall = [replace(a, labels=replace(a.labels, indices=a.labels.indices[[20] * 40])) for a in atlases]
    assert choose_settings(atlases, {}).options["slicewise"] is True
    assert choose_settings(tall, {}).options["slicewise"] is False


def test_given_options_take_precedence():
    atlases = [make_ct(seed) for seed in range(2)]
    assert choose_settings(atlases, {}).options.items() >= {"hounsfield": True, "intensity_prior": True}.items()
    options = {"hounsfield": False, "slicewise": True, "match_depth": False}
    assert choose_settings(atlases, options).options == options
    assert "intensity_prior" not in choose_settings(atlases, {"method": "pb"}).options


def test_library_stores_choices_and_never_chooses_again(tmp_path):
    atlases = [make_ct(seed) for seed in range(2)]
    write_library(tmp_path / "chosen", StoredLibrary.from_atlases(atlases))
    write_library(tmp_path / "plain", StoredLibrary(atlases))
    assert read_library(tmp_path / "chosen").options["hounsfield"] is True
    assert read_library(tmp_path / "plain").build_library().options == {}
