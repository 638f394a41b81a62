"""Correct the initial transforms of a stack, by registering each of its slices to each atlas at every depth.

The initial alignment compares slices with a rigid template, and stays near the atlases' mean depth, which cuts off an
organ that is much longer. Depths are relative to an atlas's labels, which span −1 to 1.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusion_engine.core.geometry import Box, Grid
from fusion_engine.core.images import Scan
from fusion_engine.imaging.intensity import standardize_in_place
from fusion_engine.imaging.resampling import resize_grid, resize_volumes
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.registration.affines import make_affine
from fusion_engine.registration.atlases import AlignedAtlas, Displacement
from fusion_engine.registration.deformation.dense import select_batch_size
from fusion_engine.registration.deformation.multiresolution import PyramidRegistration
from fusion_engine.registration.deformation.pyramid import Level, warp_images
from fusion_engine.registration.target import crop_target
from fusion_engine.runtime.pool import map_parallel

_DEPTHS = np.linspace(-1.4, 1.4, 15)  # of the registered atlas slices, which include the surroundings
_FITTED_DEPTHS = np.linspace(-1.1, 1.1, 12)  # at which a depth range is scored
_SIDE = 32  # pixels: enough to distinguish adjacent slices of an organ
_WINDOW_SIGMAS, _VARIANCE_FLOOR = (0, 2, 2), 1e-3  # of the local correlation
_CENTER_SIGMA = 0.3  # fraction of `_SIDE`: weights the anatomy above its surroundings
_END_SHIFTS = np.linspace(-1.6, 1.6, 33)  # the tried changes of each end's depth
_MIN_SPAN = 1.0  # half the current depth
_SHIFT_PENALTY = 0.008  # correlation per squared depth: weak evidence leaves the ends in place. Tuned on prostates
_MIN_SLICES = 3  # a range of fewer slices has no slope to fit

_CENTER_PROFILE = np.exp(-0.5 * (np.linspace(-0.5, 0.5, _SIDE) / _CENTER_SIGMA) ** 2)
_CENTER_WINDOW = np.outer(_CENTER_PROFILE, _CENTER_PROFILE) / _CENTER_PROFILE.sum() ** 2


def match_depths(target: Scan, box: Box, atlases: Sequence[AlignedAtlas]) -> list[AlignedAtlas]:
    """Return `atlases` with corrected transforms. All slices of `target` are used, within `box` along y and x."""
    slice_count = target.grid.shape[0]
    crop = crop_target(target, (slice(0, slice_count), *box[1:]), slicewise=True)
    grid = resize_grid(crop.grid, (slice_count, _SIDE, _SIDE))
    ranges = np.array([_find_slice_range(grid, aligned) for aligned in atlases])
    if min(slice_count, np.ptp(ranges, axis=1).min()) < _MIN_SLICES:
        return list(atlases)
    level, coarse_shape = Level(*crop.make_fixed_image(grid.shape), True), (slice_count, _SIDE // 2, _SIDE // 2)
    coarse = Level(resize_volumes(level.fixed, coarse_shape), resize_volumes(level.weight, coarse_shape), True)
    # `register_coarse` stops before the last level.
    registration = PyramidRegistration([coarse, level, level], batch_size=select_batch_size(level, len(_DEPTHS)))

    def correct_atlas(index: int) -> AlignedAtlas:
        aligned, (first, last) = atlases[index], ranges[index]
        shifts = (first + (_DEPTHS + 1) / 2 * (last - first))[:, None] - np.arange(slice_count)
        images = standardize_in_place(aligned.resample_images(grid, Displacement(slice_shifts=shifts))).swapaxes(0, 1)
        fields = registration.register_coarse(np.ascontiguousarray(images))
        matched = _fit_slice_range(_correlate_slices(warp_images(images, fields)[:, 0], level), ranges.mean(axis=0))
        scale = (last - first) / np.ptp(matched)
        matrix = make_affine(np.diag([scale, 1, 1]), np.array([first - scale * matched[0], 0, 0]))
        matrix[1:3] += _fit_in_plane(fields, matched, level.weight)
        return replace(aligned, transform=aligned.transform @ grid.affine @ matrix @ np.linalg.inv(grid.affine))

    return map_parallel(correct_atlas, range(len(atlases)))


def _find_slice_range(grid: Grid, aligned: AlignedAtlas) -> np.ndarray:
    """Return the z coordinates in `grid` of the two ends of the atlas's labels."""
    to_slice = np.linalg.inv(aligned.transform @ grid.affine)[0]
    positions = to_slice @ aligned.atlas.boundary_points
    half_voxel = np.abs(to_slice @ aligned.atlas.grid.affine)[:3].max() / 2
    return np.array([positions.min() - half_voxel, positions.max() + half_voxel])


def _correlate_slices(warped: np.ndarray, level: Level) -> np.ndarray:
    """Return the (depth, z) mean local correlation of the (depth, z, y, x) `warped` slices with the first modality."""
    fixed = level.fixed[0]
    fixed_mean, fixed_square = smooth_gaussian(np.stack([fixed, fixed * fixed]), _WINDOW_SIGMAS)
    mean, square, product = smooth_gaussian(np.stack([warped, warped * warped, warped * fixed]), _WINDOW_SIGMAS)
    variances = (fixed_square - fixed_mean**2 + _VARIANCE_FLOOR) * (square - mean**2 + _VARIANCE_FLOOR)
    return ((product - mean * fixed_mean) / np.sqrt(variances) * level.weight * _CENTER_WINDOW).sum(axis=(2, 3))


def _fit_slice_range(scores: np.ndarray, initial_range: np.ndarray) -> np.ndarray:
    """Return the slice range, near `initial_range`, whose line through the (depth, z) `scores` has the highest mean."""
    scores = scores - scores.mean(axis=0)  # some slices, and some depths, correlate well with everything
    scores -= scores.mean(axis=1, keepdims=True)
    shifts = np.stack(np.meshgrid(_END_SHIFTS, _END_SHIFTS), axis=-1).reshape(-1, 2)
    shifts = shifts[2 + shifts[:, 1] - shifts[:, 0] > _MIN_SPAN]
    first, last = (initial_range + shifts * np.ptp(initial_range) / 2).T
    rows = np.transpose([np.interp(_FITTED_DEPTHS, _DEPTHS, column) for column in scores.T])
    slices = np.arange(-1, rows.shape[1] + 1)  # beyond the stack, the score is the mean, 0
    along_lines = [
        np.interp(first + (depth + 1) / 2 * (last - first), slices, np.pad(row, 1))
        for depth, row in zip(_FITTED_DEPTHS, rows)
    ]
    best = np.argmax(np.mean(along_lines, axis=0) - _SHIFT_PENALTY * np.square(shifts).sum(axis=1))
    return np.array([first[best], last[best]])


def _fit_in_plane(fields: np.ndarray, slice_range: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the (2, 4) affine fit to those of the (depth, component, z, y, x) `fields` that match `slice_range`."""
    slices = np.arange(len(weight))
    depths = (slices - slice_range.mean()) / np.ptp(slice_range) * 2
    vectors = np.moveaxis(fields[np.abs(depths[:, None] - _DEPTHS).argmin(axis=1), :, slices], 1, -1).reshape(-1, 2)
    points = np.vstack([np.indices(weight.shape).reshape(3, -1), np.ones(weight.size)])
    weighted = points * (weight * _CENTER_WINDOW * (np.abs(depths) < 1)[:, None, None]).ravel()
    return np.linalg.lstsq(weighted @ points.T, weighted @ vectors)[0].T
