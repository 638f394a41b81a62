"""HDF5 data sets, with the axis names and voxel sizes that ilastik and Fiji store."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fusion_engine.core.units import get_length_mm
from fusion_engine.core.volume import SliceStream
from fusion_engine.io.formats.arrays import MICROMETER_HEADER, StoredArray, build_slices, infer_axes
from fusion_engine.io.formats.dimensions import select_position
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.extras import import_extra


@contextmanager
def open_slices(path: Path, axes: str | None = None, series: str | None = None) -> Iterator[SliceStream]:
    """Open the only numeric data set with two or more dimensions, or the one that `series` names."""
    h5py = import_extra("h5py", "microscopy", f"reading {path}")
    with h5py.File(path, "r") as file:
        nodes: dict[str, Any] = {}
        file.visititems(nodes.__setitem__)
        names = [name for name, node in nodes.items() if getattr(node, "ndim", 0) > 1 and node.dtype.kind in "buif"]
        dataset = nodes[names[select_position(path, names, series)]]
        if dataset.external or dataset.is_virtual:  # a missing part would be read as zeros
            raise InputError(f"{path}: keeps its pixels in other files, which is unsupported; give those files")
        sizes = list(dataset.attrs.get("element_size_um", ()))
        spacing = {axis: float(size) * get_length_mm("µm") for axis, size in zip("XYZ", sizes[::-1])}
        array = StoredArray(dataset, _read_axes(dataset), spacing, chunk_shape=dataset.chunks, header=MICROMETER_HEADER)
        yield build_slices(path, array, axes)


def _read_axes(dataset: Any) -> list[str]:
    if "axistags" in dataset.attrs:
        return [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    labels = [dimension.label.upper() for dimension in dataset.dims]
    return labels if {"Y", "X"} <= set(labels) else list(infer_axes(dataset.shape))
