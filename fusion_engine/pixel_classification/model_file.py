"""Save and load a pixel classifier as one archive. The string keys are the file format."""

from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.boosting.model.serialization import pack_model, unpack_model
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.archive import ArchiveContent, load_archive, require_valid, save_archive, validate_array
from fusion_engine.io.migration import Migrations
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.pixel_classification.channels import ChannelLayout
from fusion_engine.pixel_classification.learned_fill import LearnedFill
from fusion_engine.pixel_classification.learners import count_features
from fusion_engine.pixel_classification.model import PixelModel
from fusion_engine.pixel_classification.objects.model import ObjectModel
from fusion_engine.pixel_classification.status.calibration import pack_calibration, unpack_calibration
from fusion_engine.pixel_classification.unet.model import NetworkModel, pack_network_model, unpack_network_model
from fusion_engine.runtime.validation import is_positive

KIND = "model"
VERSION = 3


def _upgrade_version_1(content: ArchiveContent) -> ArchiveContent:
    """Version 1 holds the cascade alone, and nothing about its training images."""
    cascade, arrays = content
    metadata = {
        "cascade": cascade,
        "channels": None,
        "pixel_size_mm": [None] * 3,
        "axes": None,
        # It learned any fill as a class. That class is taken to be 0, unless it has no such class.
        "learned_fill_values": [] if 0 in arrays[cascade["values"]] else None,
        "learned_fill_margins": [0] * 4,
        "label_names": [],
        "palette": None,
        "merged_instances": False,
        "source_hash": "",
    }
    return metadata, arrays


def _upgrade_version_2(content: ArchiveContent) -> ArchiveContent:
    """Version 2 has KernelBoost as its only learner, and no label colours."""
    metadata, arrays = content
    legend = {"names": dict(metadata.pop("label_names"))}
    return metadata | {"unet": None, "legend": legend, "validation_scores": [], "objects": None}, arrays


MIGRATIONS: Migrations[ArchiveContent] = {1: _upgrade_version_1, 2: _upgrade_version_2}


def save_model(path: Path | str, model: PixelModel) -> None:
    learner, layout, cascade, network = model.learner, model.channels, None, None
    if isinstance(learner, NetworkModel):
        network, arrays = pack_network_model(learner)
    else:
        cascade, arrays = pack_model(learner)
    status, status_arrays = pack_calibration(model.calibration) if model.calibration else (None, {})
    metadata = {
        "cascade": cascade,
        "unet": network,
        "channels": layout and {"names": layout.names, "indices": layout.source_indices, "count": layout.source_count},
        "pixel_size_mm": model.pixel_size,
        "axes": model.axes,
        "learned_fill_values": model.learned_fill.values,
        "learned_fill_margins": model.learned_fill.margins,
        "legend": model.legend.to_dict(),
        "palette": model.palette,
        "merged_instances": model.has_merged_instances,
        "source_hash": model.source_hash,
        "validation_scores": list(model.validation_scores.items()),
        "objects": model.objects.to_dict(),
        "status": status,
    }
    save_archive(path, KIND, VERSION, metadata, arrays | status_arrays)


def load_model(path: Path | str) -> PixelModel:
    """Read and validate a model file; raise InputError if it is missing, corrupt or of a newer version."""
    metadata, arrays = load_archive(path, KIND, VERSION, MIGRATIONS)
    with wrap_read_errors(Path(path)):
        pixel_size, axes = tuple(metadata["pixel_size_mm"]), metadata["axes"]
        require_valid(len(pixel_size) == 3 and all(s is None or is_positive(s) for s in pixel_size), "pixel sizes")
        require_valid(axes is None or isinstance(axes, str), "axes")
        fill_values, palette = metadata["learned_fill_values"], metadata["palette"]
        margins = tuple(map(int, metadata["learned_fill_margins"]))
        require_valid(len(margins) == 4 and min(margins) >= 0, "fill margins")
        network = metadata["unet"]
        learner = unpack_network_model(network, arrays) if network else unpack_model(metadata["cascade"], arrays)
        status = metadata.get("status")
        return PixelModel(
            learner,
            None if metadata["channels"] is None else _unpack_layout(metadata["channels"]),
            pixel_size,
            axes,
            LearnedFill(None if fill_values is None else tuple(map(float, fill_values)), margins),
            LabelLegend.from_dict(metadata["legend"]),
            None if palette is None else validate_array(np.array(palette, np.uint8), "palette", (None, 3)),
            bool(metadata["merged_instances"]),
            str(metadata["source_hash"]),
            {int(value): float(score) for value, score in metadata["validation_scores"]},
            ObjectModel.from_dict(metadata.get("objects")),
            status and unpack_calibration(status, arrays, len(learner.values), count_features(learner)),
        )


def _unpack_layout(entry: dict[str, Any]) -> ChannelLayout:
    names, indices, count = tuple(map(str, entry["names"])), tuple(entry["indices"]), entry["count"]
    is_in_range = all(type(index) is int and 0 <= index < count for index in indices)
    require_valid(is_in_range and 0 < len(names) == len(indices), "channel indices")
    return ChannelLayout(names, indices, count)
