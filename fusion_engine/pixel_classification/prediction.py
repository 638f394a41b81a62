"""Apply a model to an image stack, one frame at a time and a few slices at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import Shape
from fusion_engine.boosting.prediction.passes import ReadSlices
from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.core.geometry import Box
from fusion_engine.core.images import get_index_dtype
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.io.manifest import Row
from fusion_engine.io.stacks import Stack
from fusion_engine.pixel_classification.channels import SourceChannels
from fusion_engine.pixel_classification.fill import crop_to_field_of_view, inpaint_scan
from fusion_engine.pixel_classification.learners import predict_example, predict_slabs
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.pixel_size import UNCALIBRATED, compute_resampled_shape, get_pixel_size
from fusion_engine.pixel_classification.resizing import Resizer
from fusion_engine.pixel_classification.status.check import StatusCheck
from fusion_engine.runtime.errors import InputError


def order_modalities(row: Row, model: PixelModel) -> Row:
    """Reorder the row's `image_<name>` columns as in training; raise InputError if the names differ."""
    names = model.learner.modalities
    if not (names and row.modalities):
        return row
    if set(row.modalities) != set(names):
        actual, expected = (", ".join(f"image_{name}" for name in group) for group in (row.modalities, names))
        raise InputError(f"{row.image}: the model was trained with {expected}, but the row has {actual}")
    return replace(row, modalities={name: row.modalities[name] for name in names})


class StackPrediction:
    """The prediction of one stack. `scratch` is the directory for the score maps of a large frame."""

    def __init__(self, model: PixelModel, stack: Stack, options: InputOptions, scratch: Path | None = None) -> None:
        self.distribution_shift = ""  # how the first unusual frame so far differs from the training images
        self._model, self._learner, self._scratch = model, model.learner, scratch
        source = SourceChannels.from_names(stack.name, stack.header.channel_names, stack.metadata.values.shape[1])
        self.stack = stack.select_channels(match_channels(model, source, options, len(stack.sources) > 1))
        self._reordering = find_canonical_reordering(stack.frame_grid)
        # Both sizes are in the stored axis order.
        self.pixel_size = get_pixel_size(stack.frame_grid, stack.header) if options.resample else UNCALIBRATED
        self.training_size = tuple(model.pixel_size[axis] for axis in np.argsort(self._reordering.order))

    def iter_slabs(self, probabilities: bool) -> Iterator[Slab]:
        """Yield the result of each frame as if it were given alone, on the stack's grid and in its storage order."""
        for frame in range(self.stack.frame_count):
            yield from self._predict_frame(frame, probabilities)

    def _predict_frame(self, frame: int, probabilities: bool) -> Iterator[Slab]:
        def read_frame(start: int, stop: int) -> Example:
            return inpaint_scan(self.stack.read_slices(start, stop, frame), self._model.learned_fill)

        shape = self.stack.frame_grid.shape
        field_of_view = crop_to_field_of_view(cache(read_frame) if shape[0] == 1 else read_frame, shape)
        if field_of_view is None:
            yield from (self._create_background(probabilities) for _ in range(shape[0]))
            return
        read, box = field_of_view
        yield from (self._create_background(probabilities) for _ in range(box[0].start))
        for slab in self._predict_resampled(read, tuple(axis.stop - axis.start for axis in box), probabilities):
            yield self._pad_slab(slab, box)
            del slab  # free it before the next one is computed
        yield from (self._create_background(probabilities) for _ in range(box[0].stop, shape[0]))

    def _predict_resampled(self, read: ReadSlices, shape: Shape, probabilities: bool) -> Iterator[Slab]:
        """Predict at the training pixel size, and interpolate the probabilities back to `shape`."""
        model_shape = compute_resampled_shape(self.stack.name, shape, self.pixel_size, self.training_size)
        if model_shape == shape:
            yield from self._predict_canonical(read, shape, probabilities)
            return
        slabs = self._predict_canonical(_resize_reader(read, shape, model_shape), model_shape, probabilities=True)
        coarse_slices = (
            planes for slab in slabs if slab.probabilities is not None for planes in slab.probabilities.swapaxes(0, 1)
        )
        values = self._learner.values
        for z, planes in enumerate(Resizer(model_shape, shape).iter_slices(lambda _: next(coarse_slices), 0, shape[0])):
            indices = planes.argmax(axis=0).astype(get_index_dtype(values))
            yield Slab(indices[None], planes[:, None] if probabilities else None).apply_mask(read(z, z + 1), values)
        next(coarse_slices, None)  # ends the progress bar, and removes the score maps

    def _predict_canonical(self, read: ReadSlices, shape: Shape, probabilities: bool) -> Iterator[Slab]:
        """Predict in canonical orientation, and yield the slabs in the stored orientation and slice order."""
        reordering, depth = self._reordering, shape[0]
        canonical_shape, reverse = tuple(shape[axis] for axis in reordering.order), 0 in reordering.flipped

        def read_canonical(start: int, stop: int) -> Example:
            bounds = (depth - stop, depth - start) if reverse else (start, stop)
            return read(*bounds).map_arrays(reordering.reorder_view)

        slabs: Iterable[Slab]
        read_slices: ReadSlices = read_canonical
        if reordering.order[0] == 0:
            slabs = predict_slabs(self._learner, read_canonical, canonical_shape, probabilities, reverse, self._scratch)
        else:  # the stored slice axis is not the canonical one, so streaming is impossible
            example = read_canonical(0, depth)
            read_slices, slabs = example.crop_slices, [predict_example(self._learner, example, probabilities)]
        check = StatusCheck(self._learner, self._model.calibration, read_slices, canonical_shape)
        slabs = check.observe_slabs(slabs, reverse)
        yield from map(lambda slab: slab.map_arrays(reordering.restore_array), slabs)  # noqa: C417 (keeps no slab alive)
        self.distribution_shift = self.distribution_shift or check.describe_problem()

    def _create_background(self, probabilities: bool, depth: int = 1) -> Slab:
        """Return the result for `depth` slices of fill."""
        values, shape = self._learner.values, (depth, *self.stack.frame_grid.shape[1:])
        background = np.tile((values == 0).astype(np.float32)[:, None, None, None], shape) if probabilities else None
        return Slab(np.zeros(shape, get_index_dtype(values)), background, np.zeros(shape, bool))

    def _pad_slab(self, slab: Slab, box: Box) -> Slab:
        """Extend a slab that covers the rows and columns of `box` to whole slices."""
        depth, *sides = slab.label_indices.shape
        if tuple(sides) == self.stack.frame_grid.shape[1:]:
            return slab
        padded = self._create_background(slab.probabilities is not None, depth)
        for array, part in zip(padded, slab):
            if array is not None:
                array[..., *box[1:]] = True if part is None else part
        return padded


def match_channels(model: PixelModel, source: SourceChannels, options: InputOptions, has_modalities: bool) -> list[int]:
    """Return the indices of the channels of an image's first file that the model reads."""
    # In Python, the channels of `image_<name>` files are further channels of one array.
    if model.channels is None or bool(model.learner.modalities) != has_modalities:
        return source.resolve_selection(options.channels)
    return model.channels.match_channels(source, options.channels, "the model")


def _resize_reader(read: ReadSlices, source_shape: Shape, shape: Shape) -> ReadSlices:
    """Return a reader of the image of `read`, resized to `shape`. It has no mask, which applies to the result."""
    resizer = Resizer(source_shape, shape, is_cubic=True)

    def read_planes(z: int) -> np.ndarray:
        example = read(z, z + 1)
        invalid = np.zeros((1, *source_shape[1:]), bool) if example.valid is None else ~example.valid
        return np.concatenate([example.channels[:, 0], invalid])

    def read_slices(start: int, stop: int) -> Example:
        resized = np.stack(list(resizer.iter_slices(read_planes, start, stop)), axis=1)
        valid = resized[-1] < 0.5
        return Example(resized[:-1], name=name, valid=None if valid.all() else valid)

    name = read(0, 1).name
    return cache(read_slices) if shape[0] == 1 else read_slices
