"""Predict a Dask array lazily, in blocks that overlap by the model's receptive field."""

import logging
from dataclasses import dataclass, replace
from itertools import product

import dask
import dask.array as da
import numpy as np

from fusion_engine.api.estimator_inputs import Sample
from fusion_engine.boosting.maps.buffer import split_evenly
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale, sample_intensities, select_slices
from fusion_engine.boosting.prediction.blocks import Span
from fusion_engine.boosting.prediction.slab import concatenate_slabs
from fusion_engine.core.volume import SliceStream, to_tczyx
from fusion_engine.io.adapters import convert_to_volume
from fusion_engine.io.stacks import Stack
from fusion_engine.pixel_classification.channels import SourceChannels
from fusion_engine.pixel_classification.fill import inpaint_scan
from fusion_engine.pixel_classification.learners import fix_intensity_scale, get_block_geometry
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.prediction import StackPrediction, match_channels
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import use_thread_budget

log = logging.getLogger(__name__)

_MAX_SIDE = 8192  # of a block without its halo. Fill is detected per block, so slices stay whole where memory allows
_MIN_BLOCK_PIXELS = 2**24  # amortises the cost of a task


@dataclass(frozen=True, eq=False)
class _FramePredictor:
    """The tasks of one image, whose (channel, z, y, x) frames already have the model's channels."""

    model: PixelModel
    name: str
    probabilities: bool
    threads: int

    def build_result(self, frame: da.Array, mask: da.Array | None) -> da.Array:
        """Return the (z, y, x) labels or the (label, z, y, x) probabilities of `frame`."""
        spans, model = self._plan_blocks(frame), self.model
        counts = tuple(map(len, spans))
        scale = self._build_scale(frame) if max(counts) > 1 and model.learner.settings.normalise else None
        leading = (len(model.classes),) * self.probabilities
        dtype = np.float32 if self.probabilities else np.min_scalar_type(model.classes[-1])
        blocks, middle = np.empty(counts, object), tuple(count // 2 for count in counts)
        predict_block = dask.delayed(self._predict_block)
        for index, block in zip(np.ndindex(counts), product(*spans)):
            outer, inner = tuple(span.outer for span in block), tuple(span.inner for span in block)
            task = predict_block(frame[:, *outer], None if mask is None else mask[outer], scale, inner, index == middle)
            blocks[index] = da.from_delayed(task, (*leading, *(axis.stop - axis.start for axis in inner)), dtype)
        return da.block(blocks.tolist())

    def _plan_blocks(self, frame: da.Array) -> list[list[Span]]:
        (halo, alignment), shape = get_block_geometry(self.model.learner), frame.shape[1:]
        depth = max(1, 2 * halo[0], min(frame.chunksize[1], _MAX_SIDE**2 // (shape[1] * shape[2])))
        lengths = max(depth, _MIN_BLOCK_PIXELS // (shape[1] * shape[2])), _MAX_SIDE, _MAX_SIDE
        return [
            [Span.from_core(core, radius, size, grid) for core in split_evenly(size, length)]
            for size, length, radius, grid in zip(shape, lengths, halo, alignment)
        ]

    def _build_scale(self, frame: da.Array) -> object:
        """Return the delayed intensity scale of `frame`, which all its blocks share."""
        row_step, column_step = (-(-size // _MAX_SIDE) for size in frame.shape[2:])
        slices = (frame[:, z : z + 1, ::row_step, ::column_step] for z in select_slices(frame.shape[1]))
        return dask.delayed(estimate_intensity_scale)(list(map(dask.delayed(self._sample_slice), slices)))

    def _sample_slice(self, planes: np.ndarray) -> np.ndarray:
        scan = self._create_stack(planes, None).read_slices(0, 1)
        return sample_intensities(*inpaint_scan(scan, self.model.learned_fill).get_slice(0))

    def _create_stack(self, block: np.ndarray, mask: np.ndarray | None) -> Stack:
        """Wrap a block without the checks of a whole image, since a block may be constant or entirely masked."""
        volume = convert_to_volume(block, name=self.name, axes="CZYX")
        masks = None if mask is None else SliceStream.from_volume(replace(volume, values=mask[None, None]))
        return Stack([SliceStream.from_volume(volume)], masks)

    def _predict_block(
        self, block: np.ndarray, mask: np.ndarray | None, scale: np.ndarray | None, inner: tuple, warns: bool
    ) -> np.ndarray:
        model = self.model
        if scale is not None:
            model = replace(model, learner=fix_intensity_scale(model.learner, scale))
        with use_thread_budget(self.threads):
            prediction = StackPrediction(model, self._create_stack(block, mask), InputOptions())
            slab = concatenate_slabs(list(prediction.iter_slabs(self.probabilities)))
        if warns and prediction.distribution_shift:
            log.warning("%s is %s", self.name, prediction.distribution_shift)
        slab = model.objects.merge_boundaries(slab, model.values)
        return (slab.to_values(model.classes) if slab.probabilities is None else slab.probabilities)[..., *inner]


def predict_lazily(
    model: PixelModel, sample: Sample, options: InputOptions, probabilities: bool, threads: int | None
) -> da.Array:
    """Return the labels, or the probabilities with the labels last, of a sample whose image is a Dask array."""
    name, axes = f"image {sample.number}", sample.check_array_axes(model.learner.channel_count > 1)
    frames = to_tczyx(sample.image, axes)
    kept_axes = [index for index, axis in enumerate("TZYX") if axis in axes]
    shape = tuple(np.delete(frames.shape, 1)[kept_axes].tolist())
    if sample.mask is not None and np.shape(sample.mask) != shape:
        raise InputError(f"the mask of {name} must be an array of shape {shape}, got {np.shape(sample.mask)}")
    masks = None if sample.mask is None else to_tczyx(da.asarray(sample.mask), axes.replace("C", ""))[:, 0]
    frames = frames[:, match_channels(model, SourceChannels.from_names(name, (), frames.shape[1]), options, False)]
    # Dask runs the blocks in parallel, so each takes one thread by default.
    predictor = _FramePredictor(replace(model, channels=None), name, probabilities, threads or 1)
    result = da.stack([predictor.build_result(f, None if masks is None else masks[t]) for t, f in enumerate(frames)])
    if probabilities:
        result = da.moveaxis(result, 1, -1)
    return result[tuple(slice(None) if axis in axes else 0 for axis in "TZYX")]
