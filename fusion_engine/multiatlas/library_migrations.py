"""Upgrade the content of library files from earlier format versions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fusion_engine.core.bounding_box import expand_bounds, find_label_bounds
from fusion_engine.core.images import LabelMap, Scan
from fusion_engine.imaging.conversion import invalidate_fill
from fusion_engine.io.archive import ArchiveContent
from fusion_engine.io.atlases import validate_atlases
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)

_MASK_MARGIN = 2  # voxels around the labels: a mask that ends closer to them may cut a structure


def upgrade_version_2(content: ArchiveContent) -> ArchiveContent:
    """Add the fields of version 3. Version 2 had no label names, and stored its atlases without interpreting them."""
    metadata, arrays = content
    atlases = [stored | {"annotated_values": None} for stored in metadata["atlases"]]
    return metadata | {"atlases": atlases, "label_names": [], "has_raw_atlases": True}, arrays


def upgrade_version_3(content: ArchiveContent) -> ArchiveContent:
    """Add the fields of version 4. Version 3 had names but no colours, and no mirrored atlases."""
    metadata, arrays = content
    legend = {"names": dict(metadata["label_names"])}
    if corrector := metadata["corrector"]:
        corrector = corrector | {
            "spacing": [corrector["gap"], corrector["pixel"], corrector["pixel"]],
            "atlas_count": len(metadata["atlases"]),
            "atlas_folds": [],
            "opposite_indices": [],
            "neighbor_weight": 0.0,
            "has_reranker": False,
        }
    return metadata | {"legend": legend, "corrector": corrector, "mirror_pairs": None, "added_ids": []}, arrays


def reinterpret_atlases(path: Path, atlases: Sequence[Scan]) -> list[Scan]:
    """Detect the fill and the unannotated labels in the atlases of the version 2 library `path`, as a manifest does."""

    def restore_scan(atlas: Scan) -> Scan:
        assert atlas.labels
        labels = LabelMap.from_values(atlas.labels.to_values(), atlas.grid, atlas.labels.name)  # only its own values
        return _convert_mask(replace(atlas, channels=tuple(map(invalidate_fill, atlas.channels)), labels=labels))

    def restore_values(atlas: Scan) -> Scan:  # the corrector also has the labels that occur only outside masks
        assert atlas.labels and atlases[0].labels
        return replace(atlas, labels=atlas.labels.remap_indices(atlases[0].labels.values))

    results = list(map(restore_values, validate_atlases(map_parallel(restore_scan, atlases))))
    has_fill = any(image.fill is not None for atlas in results for image in atlas.channels)
    if has_fill or any(atlas.mask is not None or atlas.annotated_values is not None for atlas in results):
        log.warning(
            "%s: its atlases are padded or partly labelled, which the release that trained it did not take into "
            "account; run `prepare` again for an accurate corrector and predicted Dice",
            path,
        )
    return results


def _convert_mask(atlas: Scan) -> Scan:
    """Convert a mask that surrounds all labels to invalid voxels: in version 2, it only excluded intensities."""
    assert atlas.labels
    mask, box = atlas.mask, expand_bounds(find_label_bounds(atlas.labels.indices), _MASK_MARGIN, atlas.grid.shape)
    if mask is None or not mask[box].all():
        return atlas
    channels = (replace(image, valid=mask if image.valid is None else image.valid & mask) for image in atlas.channels)
    return replace(atlas, channels=tuple(channels), mask=None)
