"""Bring labels, masks and additional modalities onto the grid of their image.

Reading an input must not import Numba, so this module interpolates with SciPy, in double precision and only when
the grids differ. Registration uses the float32 kernels of `resampling` instead.
"""

import logging
import math
from dataclasses import replace
from itertools import starmap

import numpy as np

from fusion_engine.core.geometry import Box, Grid, compute_index_matrix
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.orientation import Reordering, find_reordering
from fusion_engine.core.volume import Volume, list_grid_pairs
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once

type GriddedData = Image | LabelMap | Volume


def is_same_layout(source: GriddedData, reference: GriddedData) -> bool:
    """Return whether the grids match. If either lacks world coordinates, only the shapes are compared."""
    if _has_world_coordinates(source, reference):
        return reference.grid.matches(source.grid)
    return source.grid.shape == reference.grid.shape


def reorder_to_grid(array: np.ndarray, source: GriddedData, reference: GriddedData) -> np.ndarray:
    """Return `array`, which is on the grid of `source`, in the storage order of `reference`.

    Raise `InputError` if the grids differ in more than storage order.
    """
    if is_same_layout(source, reference):
        return array
    if reordering := _find_reordering(source, reference):
        return reordering.reorder_array(array)
    raise InputError(_describe_mismatch(source, reference))


def embed_in_grid(array: np.ndarray, source: GriddedData, reference: GriddedData) -> np.ndarray:
    """Return labels or a mask as `reorder_to_grid` does, but accept a subgrid of `reference`, with 0 outside it."""
    if (subgrid := _find_subgrid(source, reference)) is None:
        return reorder_to_grid(array, source, reference)
    box, reordering = subgrid
    log_once(source.name, "covers only a part of its image, and is taken as 0 outside that part", logging.INFO)
    embedded = np.zeros(reference.grid.shape, array.dtype)
    embedded[box] = reordering.reorder_view(array)
    return embedded


def can_embed(source: GriddedData, reference: GriddedData) -> bool:
    """Return whether `embed_in_grid` accepts the two grids."""
    return bool(
        is_same_layout(source, reference) or _find_reordering(source, reference) or _find_subgrid(source, reference)
    )


def align_labels(labels: LabelMap, reference: GriddedData) -> LabelMap:
    """Return `labels` on the grid of `reference`, as `embed_in_grid` does."""
    indices = embed_in_grid(labels.indices, labels, reference)
    return replace(labels, indices=indices, grid=reference.grid, header=reference.header)


def resample_modality(image: Image, reference: GriddedData) -> Image:
    """Return another modality of the same subject on the grid of `reference`, interpolating only if necessary."""
    if _has_world_coordinates(image, reference) and _find_reordering(image, reference) is None:
        return _interpolate_image(image, reference)
    valid, fill = (
        None if mask is None else reorder_to_grid(mask, image, reference) for mask in (image.valid, image.fill)
    )
    voxels = reorder_to_grid(image.voxels, image, reference)
    return replace(image, voxels=voxels, grid=reference.grid, valid=valid, header=reference.header, fill=fill)


def _list_grid_pairs(source: GriddedData, reference: GriddedData) -> list[tuple[Grid, Grid]]:
    if not _has_world_coordinates(source, reference):
        return []
    return list_grid_pairs(source.grid, source.header, reference.grid, reference.header)


def _find_reordering(source: GriddedData, reference: GriddedData) -> Reordering | None:
    return next(filter(None, starmap(find_reordering, _list_grid_pairs(source, reference))), None)


def _find_subgrid(source: GriddedData, reference: GriddedData) -> tuple[Box, Reordering] | None:
    """Return the box of `reference` that a smaller `source` covers, and the reordering to it; None if there is none."""
    shape = source.grid.shape
    if math.prod(shape) >= math.prod(reference.grid.shape):
        return None
    for grid, outer in _list_grid_pairs(source, reference):
        if not (source.header.segment_names or source.header.segment_colors) and not _has_own_origin(grid, outer):
            continue
        corners = np.rint(outer.to_index(grid.to_world(np.array([(1, 1, 1), shape]) - 1))).astype(int)
        z, y, x = map(slice, corners.min(axis=0).tolist(), (corners.max(axis=0) + 1).tolist())
        is_inside = (corners >= 0).all() and (corners < outer.shape).all()
        if is_inside and (reordering := find_reordering(grid, outer.crop((z, y, x)))):
            return (z, y, x), reordering
    return None


def _has_own_origin(grid: Grid, outer: Grid) -> bool:
    """Return False for the affine of `outer` and for a default one: an array of any region may be saved with those."""
    is_default = np.array_equal(np.abs(grid.affine), Grid.from_spacing(grid.shape).affine)
    return not is_default and not grid.matches(Grid(grid.shape, outer.affine))


def _describe_mismatch(source: GriddedData, reference: GriddedData) -> str:
    shape = reference.grid.shape
    axes = {(1, *shape[:2]): "YXC", (1, *shape[1:]): "CYX"}.get(source.grid.shape)
    if axes is None or reference.header.has_world_coordinates:
        return (
            f"{source.name} is not on the grid of {reference.name}: it has {source.grid.format_with_axes()}, "
            f"expected {reference.grid.format_with_axes()}; resample it (labels by nearest neighbour)"
        )
    return (
        f"{source.name} is 2D, {source.grid.shape[1:]}, but {reference.name} was read as a (z, y, x) stack of shape "
        f'{shape}; if it has channels, name its axes: axes="{axes}" in Python, or --axes {axes}'
    )


def _has_world_coordinates(first: GriddedData, second: GriddedData) -> bool:
    return first.header.has_world_coordinates and second.header.has_world_coordinates


def _interpolate_image(image: Image, reference: GriddedData) -> Image:
    """Interpolate `image` linearly. Voxels outside it become invalid and take its minimum."""
    from scipy.ndimage import affine_transform

    matrix = compute_index_matrix(reference.grid, image.grid)
    source_valid = np.ones(image.grid.shape, bool) if image.valid is None else image.valid
    shape = reference.grid.shape
    valid = affine_transform(source_valid, matrix, output_shape=shape, order=0, mode="grid-constant")
    if not valid.any():
        raise InputError(
            f"{image.name} ({image.grid}) does not overlap {reference.name} ({reference.grid}); "
            "the modalities of a subject must be registered to each other"
        )
    voxels = affine_transform(image.voxels, matrix, output_shape=shape, order=1, mode="nearest")
    voxels[~valid] = image.voxels.min()
    return Image(voxels, reference.grid, image.name, None if valid.all() else valid, reference.header)
