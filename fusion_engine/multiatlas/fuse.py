"""Label fusion without registration, of atlases that are already on the target's grid."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from fusion_engine.core.bounding_box import expand_bounds, find_label_bounds
from fusion_engine.core.geometry import Box
from fusion_engine.core.images import Image, Scan
from fusion_engine.core.orientation import Reordering, find_canonical_reordering, reorient_scan
from fusion_engine.core.probabilities import TRUNCATION_WARNING
from fusion_engine.fusion.methods import fuse_labels
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.registry import METHODS
from fusion_engine.imaging.cropping import find_content_box
from fusion_engine.imaging.intensity import estimate_deciles, match_deciles
from fusion_engine.imaging.masks import compute_output_mask, fill_invalid_voxels
from fusion_engine.imaging.regridding import reorder_to_grid
from fusion_engine.io.atlases import check_modalities
from fusion_engine.multiatlas.annotation import build_annotated_table
from fusion_engine.multiatlas.postprocessing import apply_graph_cut
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.registration.partial_labels import find_known_mask
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)

_MATCHING_MARGIN = 8  # voxels around the labels that histogram matching includes, so that it sees adjacent tissue


def fuse_scans(
    target: Scan, atlases: Sequence[Scan], settings: SegmentSettings, match_intensities: bool = True
) -> Segmentation:
    """Fuse `atlases`, which must share their label values, inside the bounding box that the method needs."""
    for atlas in atlases:
        check_modalities(target, len(atlas.channels), atlas.modalities)
    fusion, method = settings.fusion, METHODS[settings.fusion.method]
    label_maps = [reorder_to_grid(atlas.labels.indices, atlas.image, target.image) for atlas in atlases if atlas.labels]
    crop = _Crop.from_labels(label_maps, target, fusion.read_radius if method.is_local else max(target.grid.shape))
    valid_masks = [crop.crop_valid_mask(image, image) for image in target.channels]
    fixed = crop.stack_arrays([image.voxels for image in target.channels])
    for channel, valid in zip(fixed, valid_masks):
        channel[...] = fill_invalid_voxels(channel[None], valid)[0]
    moving = np.empty((len(atlases) * method.uses_intensities, *fixed.shape), np.float32)
    should_match = match_intensities and method.uses_intensities
    all_knots = [estimate_deciles(channel[crop.matching_box]) if should_match else None for channel in fixed]

    def copy_atlas(index: int) -> None:
        for modality, (image, reference) in enumerate(zip(atlases[index].channels, target.channels)):
            _copy_intensities(image, reference, crop, all_knots[modality], moving[index, modality])
            if (valid := valid_masks[modality]) is not None:  # where the target has no value, no atlas may differ
                np.copyto(moving[index, modality], fixed[modality], where=~valid)

    map_parallel(copy_atlas, range(len(moving)))
    values = next(atlas.labels.values for atlas in atlases if atlas.labels)
    mask = None if (output_mask := compute_output_mask(target)) is None else crop.stack_arrays([output_mask])[0]
    labels, known = crop.stack_arrays(label_maps), _stack_known_masks(atlases, target.image, crop)
    annotated = build_annotated_table([atlas.annotated_values for atlas in atlases], values)
    problem = FusionProblem(fixed, moving, labels, len(values), crop.order.grid.spacing, mask, known, annotated)
    problem = replace(problem, slicewise=settings.registration.slicewise)
    if log.isEnabledFor(logging.INFO):
        log.info("fusing with %s", fusion.resolve_defaults(problem).format_summary(fusion.method))
    result = Segmentation(fuse_labels(problem, fusion), crop.box, target.grid, values)
    if result.probabilities.is_truncated:
        log.warning("%s: %s", target.image.name, TRUNCATION_WARNING)
    return apply_graph_cut([result], [target])[0] if settings.graph_cut else result


class _Crop(NamedTuple):
    """The part of the target's grid that is fused, in the canonical orientation."""

    order: Reordering
    box: Box
    matching_box: tuple[slice, ...]  # relative to `box`: the voxels whose histograms are matched

    @classmethod
    def from_labels(cls, label_maps: Sequence[np.ndarray], target: Scan, margin: int) -> Self:
        """Bound the non-zero voxels of all `label_maps`, with `margin` voxels on each side, but no border of fill."""
        order, labelled = find_canonical_reordering(target.grid), label_maps[0].copy()
        for labels in label_maps[1:]:
            labelled |= labels
        content_box = None if target.image.fill is None else find_content_box([reorient_scan(target)])
        content = content_box or tuple(slice(0, size) for size in order.grid.shape)
        labelled, offsets = order.reorder_view(labelled)[content], np.array([[axis.start] for axis in content])
        bounds = find_label_bounds(labelled)
        inner_box = expand_bounds(bounds, margin, labelled.shape)
        z, y, x = (
            slice(axis.start + offset, axis.stop + offset) for axis, [offset] in zip(inner_box, offsets.tolist())
        )
        bounds -= [[axis.start] for axis in inner_box]
        return cls(order, (z, y, x), expand_bounds(bounds, _MATCHING_MARGIN, labelled.shape))

    def crop_array(self, array: np.ndarray) -> np.ndarray:
        return self.order.reorder_view(array)[self.box]

    def stack_arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([self.crop_array(array) for array in arrays])

    def crop_valid_mask(self, image: Image, target: Image) -> np.ndarray | None:
        """Return `image.valid` in this box of the grid of `target`; None if the entire box is valid."""
        valid = None if image.valid is None else self.crop_array(reorder_to_grid(image.valid, image, target))
        return None if valid is None or valid.all() else valid


def _stack_known_masks(atlases: Sequence[Scan], target: Image, crop: _Crop) -> np.ndarray | None:
    """Return `FusionProblem.known` for the masks of `atlases`."""
    masks = [None if atlas.mask is None else find_known_mask(atlas) for atlas in atlases]
    if all(mask is None for mask in masks):
        return None
    everywhere = np.broadcast_to(True, target.grid.shape)
    return crop.stack_arrays(
        [everywhere if mask is None else reorder_to_grid(mask, a.image, target) for mask, a in zip(masks, atlases)]
    )


def _copy_intensities(image: Image, target: Image, crop: _Crop, knots: list[float] | None, out: np.ndarray) -> None:
    """Crop an atlas `image` into `out`. With `knots`, the deciles of `target`, also match its histogram to them."""
    image_valid, target_valid = crop.crop_valid_mask(image, target), crop.crop_valid_mask(target, target)
    masks = [mask for mask in (image_valid, target_valid) if mask is not None]
    valid = np.all(masks, axis=0)[crop.matching_box] if masks else ...
    if valid is not ... and not valid.any():
        raise InputError(
            f"{image.name} and {target.name} have no voxel near the labels that is finite and not fill in both"
        )
    out[...] = fill_invalid_voxels(crop.crop_array(reorder_to_grid(image.voxels, image, target))[None], image_valid)[0]
    if knots:
        knots = estimate_deciles(crop.crop_array(target.voxels)[crop.matching_box][valid]) if masks else knots
        match_deciles(out, estimate_deciles(out[crop.matching_box][valid]), knots)
