"""Propagation of images, probabilities and warped atlases between the frames of one subject."""

from dataclasses import replace

import numpy as np

from fusion_engine.core.geometry import Box
from fusion_engine.core.images import Scan
from fusion_engine.imaging.resampling import resample_labels, resample_volumes
from fusion_engine.registration.deformation.multiresolution import compute_dense_fields
from fusion_engine.registration.pipeline import WarpedAtlases
from fusion_engine.registration.target import crop_target

_MAX_UNKNOWN_WEIGHT = 0.25  # a smaller share of the interpolation moves a boundary by a fraction of a voxel at most


def estimate_motion(source: Scan, frame: Scan, box: Box) -> np.ndarray:
    """Return the (component, z, y, x) displacement from each voxel of `frame` in `box` to its match in `source`.

    Both scans must be in canonical orientation, on one grid. Thick slices move only in-plane.
    """
    slicewise = frame.grid.slice_axis is not None
    crop = crop_target(frame, box, slicewise)
    fixed, weight = crop.make_fixed_image(crop.grid.shape)
    moving = crop_target(source, box, slicewise).make_fixed_image(crop.grid.shape)[0][None]
    return compute_dense_fields(fixed, weight, moving, crop.slicewise)[0]


def propagate_maps(maps: np.ndarray, source: Scan, frame: Scan, box: Box) -> np.ndarray:
    """Warp (map, z, y, x) images or probabilities, which cover `box`, from `source` to `frame`."""
    return resample_volumes(maps, np.eye(4), maps.shape[-3:], estimate_motion(source, frame, box))


def propagate_atlases(warped: WarpedAtlases, source: Scan, frame: Scan) -> WarpedAtlases:
    """Warp atlases that are registered to `source` onto `frame`, with one registration for all of them."""
    field, shape = estimate_motion(source, frame, warped.box), warped.labels.shape[1:]
    images = resample_volumes(warped.images, np.eye(4), shape, field)
    labels = np.stack([resample_labels(indices, np.eye(4), shape, field) for indices in warped.labels])
    known = None
    if warped.known is not None:
        known = resample_volumes(~warped.known, np.eye(4), shape, field) < _MAX_UNKNOWN_WEIGHT
    target = crop_target(frame, warped.box, warped.slicewise).voxels
    return replace(warped, target=target, images=images, labels=labels, known=known)
