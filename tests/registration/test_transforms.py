from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from fusion_engine.core.geometry import Grid
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.registration.affines import make_affine
from fusion_engine.runtime.pool import use_thread_budget
from tests.registration.test_pipeline import (
    PLANE,
    STACK,
    VOLUME,
    compute_mean_dice,
    make_cohort,
    make_phantom,
    register_centered,
    replace_voxels,
)

OBLIQUE = make_affine(Rotation.from_euler("xz", (20, 15), degrees=True).as_matrix(), np.array([30.0, -12.0, 7.0]))


def to_sitk_labels(scan, dimension):
    image = sitk.GetImageFromArray(scan.labels.indices)
    image.SetSpacing(scan.grid.spacing[::-1])
    image.SetOrigin(scan.grid.affine[:3, 3].tolist())
    image.SetDirection((scan.grid.affine[:3, 2::-1] / scan.grid.spacing[::-1]).ravel().tolist())
    return image if dimension == 3 else image[:, :, 0]


@pytest.mark.parametrize(
    ("grid", "dimension", "method"),
    [
        (Grid((9, 70, 76), OBLIQUE @ STACK.affine), 3, "dense"),
        (Grid(VOLUME.shape, OBLIQUE @ VOLUME.affine), 3, "dense"),
        (Grid.from_spacing((1, 170, 176), (1, 0.8, 0.8)), 2, "dense"),
        (STACK, 3, "dense"),  # the labels reach the end slices
        (PLANE, 3, "ffd"),
        (STACK, 3, "affine"),
    ],
)
def test_sitk_transform_reproduces_warped_labels(grid, dimension, method, tmp_path):
    target, shift = make_phantom(grid, 0), 0.0 if grid.shape[0] == 1 else 3.0
    atlas_grid = Grid(grid.shape, grid.affine @ np.diag([1, 1.4, 1.4, 1]))
    atlases = [make_phantom(atlas_grid, seed, z_shift=shift * seed) for seed in (1, 2, 3)]
    warped = register_centered(target, atlases, full_grid=True, shift=shift * (method != "affine"), method=method)
    for index, labels, transform in zip(warped.selected, warped.labels, warped.transforms, strict=True):
        sitk.WriteTransform(transform.to_sitk(dimension), tmp_path / "transform.h5")
        images = (to_sitk_labels(scan, dimension) for scan in (atlases[index], target))
        resampled = sitk.Resample(*images, sitk.ReadTransform(tmp_path / "transform.h5"), sitk.sitkLabelLinear)
        assert compute_label_dice(sitk.GetArrayFromImage(resampled).reshape(grid.shape), labels, 4).min() > 0.995


@pytest.mark.parametrize("grid", [STACK, PLANE, VOLUME])
def test_sitk_registration_improves_on_affine_transform(grid):
    target, atlases = make_cohort(grid)
    affine_only, deformed = (register_centered(target, atlases[:1], method=name) for name in ("affine", "sitk"))
    assert compute_mean_dice(target, deformed) > compute_mean_dice(target, affine_only) + 0.08


def test_sitk_registration_is_independent_of_thread_count():
    target, atlases = make_cohort(PLANE)
    results = []
    for thread_count in (1, 2):
        with use_thread_budget(thread_count):
            results.append(register_centered(target, atlases, method="sitk").images)
    assert np.array_equal(*results)


def test_sitk_registration_skips_blank_and_masked_slices():
    target, atlases = make_cohort(STACK)
    voxels, mask = target.image.voxels.copy(), np.ones(STACK.shape, bool)
    voxels[0], mask[1], mask[2, :, :38] = 0.45, False, False
    warped = register_centered(replace(replace_voxels(target, voxels), mask=mask), atlases[:1], True, method="sitk")
    field = warped.transforms[0].deformation.field
    assert np.abs(field).max(axis=(0, 2, 3))[9:14].astype(bool).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(("grid", "slicewise"), [(STACK, False), (VOLUME, True)])
def test_slicewise_setting_overrides_voxel_spacing(grid, slicewise):
    target, atlases = make_cohort(grid)
    warped = register_centered(target, atlases, full_grid=True, slicewise=slicewise)
    assert warped.slicewise == slicewise and len(warped.transforms[0].deformation.field) == 3 - slicewise
    assert compute_mean_dice(target, warped) > 0.87
