"""Convert the arguments of the estimator's methods to scans and stacks."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Scan
from fusion_engine.core.volume import Volume, broadcast_frames
from fusion_engine.imaging.conversion import to_channels, to_labels, to_mask
from fusion_engine.imaging.masks import apply_scribble_mask
from fusion_engine.imaging.regridding import align_labels, embed_in_grid
from fusion_engine.io.adapters import convert_to_volume
from fusion_engine.io.manifest import parse_annotated_labels
from fusion_engine.io.scans import extract_scribbles
from fusion_engine.io.stacks import Stack
from fusion_engine.runtime.errors import InputError

_MAX_COLOR_SAMPLES = 4  # a last axis this short holds the samples of RGB or RGBA, not the columns of a stack


class Sample(NamedTuple):
    """One image as the caller gave it, with its annotations."""

    number: int  # its index in the caller's list
    axes: str | None
    image: Any
    labels: Any
    mask: Any
    annotated_labels: Any

    def load_stack(self, expects_channels: bool = False) -> Stack:
        """Load the image and its mask for prediction. `expects_channels` says that the model reads several."""
        volume = self._load_image()
        if expects_channels and self._is_ambiguous_array:
            raise self._make_axes_error("the model reads several channels")
        return Stack.from_volumes(volume, self._load_annotation(self.mask, "mask"))

    def check_array_axes(self, expects_channels: bool) -> str:
        """Return the axes of an array image without reading it, or raise InputError if they do not suit it."""
        if expects_channels and self._is_ambiguous_array:
            raise self._make_axes_error("the model reads several channels")
        corner = np.zeros([1] * self.image.ndim, self.image.dtype)
        convert_to_volume(corner, name=f"image {self.number}", axes=self.axes)
        self._check_array_width()
        return (self.axes or "ZYX"[-self.image.ndim :]).upper()

    def iter_scans(self, unlabelled: float | None) -> Iterator[Scan]:
        """Yield a labelled scan per frame of a 4D image, or one scan. Pixels labelled `unlabelled` leave its mask."""
        if self.labels is None:
            raise InputError(f"image {self.number} needs labels")
        volume, mask = self._load_image(), self._load_annotation(self.mask, "mask")
        labels, frame_count = self._load_annotation(self.labels, "labels"), len(volume.values)
        assert labels
        if len(labels.values) != frame_count:
            raise InputError(f"{volume.name} has {frame_count} frame(s), but {labels.name} has {len(labels.values)}")
        values, names = parse_annotated_labels(self.annotated_labels)
        masks = broadcast_frames(mask, volume.name, frame_count) if mask and frame_count > 1 else [mask] * frame_count
        for frame, frame_mask in enumerate(masks):
            channels, frame_labels = to_channels(volume.get_frame(frame)), labels.get_frame(frame)
            scan = Scan(str(self.number), channels, annotated_values=values, annotated_names=names)
            if frame_mask:
                scan = replace(scan, mask=embed_in_grid(to_mask(frame_mask), frame_mask, scan.image))
            if unlabelled is not None:
                frame_labels, annotated = extract_scribbles(frame_labels, unlabelled)
                scan = apply_scribble_mask(scan, annotated, frame_labels)
            yield replace(scan, labels=align_labels(to_labels(frame_labels), scan.image))

    @property
    def _is_ambiguous_array(self) -> bool:
        return self.axes is None and _is_array(self.image) and self.image.ndim == 3

    def _make_axes_error(self, reason: str) -> InputError:
        shape = self.image.shape
        axes = "YXC" if shape[2] < shape[0] else "CYX"
        return InputError(
            f"image {self.number}: an array of shape {shape} is read as a stack (z, y, x), but {reason}; "
            f'if it has a channel axis, set axes="{axes}"'
        )

    def _check_array_width(self) -> None:
        if self._is_ambiguous_array and self.image.shape[2] <= _MAX_COLOR_SAMPLES < self.image.shape[0]:
            raise self._make_axes_error(f"is only {self.image.shape[2]} pixel(s) wide")

    def _load_image(self) -> Volume:
        self._check_array_width()
        volume = convert_to_volume(self.image, name=f"image {self.number}", axes=self.axes)
        if volume.header.axes != "TYX" or len(volume.values) == 1:
            return volume
        # As in a file, time goes on the z axis, where the labels and the mask of the same shape have it.
        grid = Grid((len(volume.values), *volume.grid.shape[1:]), volume.grid.affine)
        return replace(volume, values=volume.values.swapaxes(0, 2), grid=grid)

    def _load_annotation(self, source: Any, kind: str) -> Volume | None:
        return None if source is None else convert_to_volume(source, name=f"{kind} {self.number}")


def is_dask_array(source: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(source, sys.modules["dask.array"].Array)


def _is_array(source: Any) -> bool:
    return isinstance(source, np.ndarray) or is_dask_array(source)


def is_batch(images: Any, axes: str | None) -> bool:
    """Return whether `images` holds several images."""
    if _is_array(images):
        return images.dtype == object or images.ndim == len(axes or "ZYX") + 1
    return isinstance(images, list | tuple)


def list_samples(
    images: Any, axes: str | None, labels: Any = None, masks: Any = None, annotated_labels: Any = None
) -> list[Sample]:
    """Pair each image with its entry of the other arguments, or raise InputError if their lengths differ."""
    has_several = is_batch(images, axes)
    columns = [list(images) if has_several else [images]]
    if not has_several and annotated_labels is not None:
        annotated_labels = [annotated_labels]  # a single image's entry may itself be a list
    for name, source in (("label maps", labels), ("masks", masks), ("annotated_labels", annotated_labels)):
        if source is None:
            columns.append([None] * len(columns[0]))
            continue
        is_list = isinstance(source, list | tuple) or (_is_array(source) and has_several)
        columns.append(list(source) if is_list else [source])
        if len(columns[-1]) != len(columns[0]):
            raise InputError(f"got {len(columns[0])} images, but {len(columns[-1])} {name}")
    return [Sample(index, axes, *sources) for index, sources in enumerate(zip(*columns))]


def match_container(images: Any, axes: str | None, results: list[Any]) -> Any:
    """Return `results` as one item, a stacked array or a list, matching the form of `images`."""
    if not is_batch(images, axes):
        return results[0]
    is_array = _is_array(images) and images.dtype != object
    return np.stack(results) if is_array else results
