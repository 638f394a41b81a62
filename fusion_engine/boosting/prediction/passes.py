"""Predict an image of any size. The result does not depend on the partition into blocks.

An image that fits in memory goes through all levels in one pass. A larger image takes one pass per level, with the
score maps on disk in between, because the halo of one level is much smaller than that of the cascade.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import Shape
from fusion_engine.boosting.maps.feature_bank import FeatureExtractor
from fusion_engine.boosting.maps.features import SUPERPIXEL_BLOCK, downsample_blocks
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale, sample_intensities, select_slices
from fusion_engine.boosting.model.cascade import Level, decode_estimates
from fusion_engine.boosting.model.model import Model, create_initial_estimates
from fusion_engine.boosting.prediction.blocks import BlockPlanner, Span, Spool, Tile, scale_slice
from fusion_engine.boosting.prediction.slab import Slab, concatenate_slabs
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

_ALL = slice(None)

type ReadSlices = Callable[[int, int], Example]


def predict_example(model: Model, example: Example, probabilities: bool = True) -> Slab:
    """Predict an image in memory, and return the result as one slab."""
    model.check_example(example)
    return concatenate_slabs(list(predict_slabs(model, example.crop_slices, example.channels.shape[1:], probabilities)))


def predict_slabs(
    model: Model,
    read: ReadSlices,
    shape: Shape,
    probabilities: bool,
    reverse: bool = False,
    scratch: Path | None = None,
) -> Iterator[Slab]:
    """Yield the result for an image of `shape` (z, y, x), whose slices `read(start, stop)` returns.

    `reverse` yields the last slab first. `scratch` is the directory for the score maps of a large image.
    """
    passes = _Passes(model, read, shape, probabilities)
    with ExitStack() as files:
        for level_number, level in enumerate(() if passes.is_single_pass else model.levels, 1):
            spool = Spool(len(level.nodes) + passes.label_count - 1, passes.planner.shape, scratch)
            passes.store_level(level, files.enter_context(closing(spool)), f"Level {level_number}")
        yield from passes.iter_slabs(reverse)


class _Passes:
    """The passes over one image. `spools` holds the volumes of the completed levels."""

    def __init__(self, model: Model, read: ReadSlices, shape: Shape, probabilities: bool) -> None:
        self.model, self.shape, self.probabilities = model, shape, probabilities
        self.label_count, self.normalized = len(model.values), model.settings.normalise_scores
        self.spools: list[Spool] = []
        self._read, self._cached = read, dict[tuple[int, int], Example]()
        channels = model.channels
        map_count = sum(len(level.nodes) + self.label_count for level in model.levels)
        float_count = model.channel_count + self.label_count * (probabilities + model.has_prior)
        self.planner = BlockPlanner(
            (shape[0], *(-(-size // channels.step) for size in shape[1:])),
            voxel_bytes=channels.count + map_count + 4 * self.label_count,
            slice_bytes=4 * float_count * shape[1] * shape[2],
            grid=2 * SUPERPIXEL_BLOCK if channels.superpixels else 1,
        )
        self.is_single_pass = self.planner.fits_in_memory
        self.scale = self._estimate_scale() if model.settings.normalise else model.scale

    def _read_window(self, slices: slice) -> Example:
        """Read and validate `slices`, caching the most recent window."""
        key = slices.start, slices.stop
        if key not in self._cached:
            self._cached.clear()
            self._cached[key] = self._read(*key)
            self.model.check_example(self._cached[key])
        return self._cached[key]

    def _estimate_scale(self) -> np.ndarray:
        def sample_slice(z: int) -> np.ndarray:
            slices = slice(0, self.shape[0]) if self.is_single_pass else slice(z, z + 1)
            return sample_intensities(*self._read_window(slices).get_slice(z - slices.start))

        return estimate_intensity_scale(list(map(sample_slice, select_slices(self.shape[0]))))

    def _plan_blocks(self, radius: Sequence[int]) -> tuple[list[Span], list[Tile], int]:
        margin = self.model.channels.receptive_radius + 1  # 1 for the interpolation
        halo = (int(radius[0]), int(radius[1] + margin), int(radius[2] + margin))
        return self.planner.plan_blocks(halo)

    def _load_state(
        self, slab: Span, tile: Tile, extractors: Sequence[FeatureExtractor] | None
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Return a block's cascade state and active mask. With `extractors`, compute only the channels they read."""
        channels, step = self.model.channels, self.model.channels.step
        rows, columns = (scale_slice(span.outer, step) for span in tile)
        part = self._read_window(slab.outer).crop((_ALL, rows, columns))
        slices, required = None, None
        if extractors is not None:
            sources = [(v, dz) for extractor in extractors for v, dz in extractor.sources if v < channels.count]
            halo = max((abs(distance) for _, distance in sources), default=0)
            slices = Span.from_core(slab.inner, halo, part.channels.shape[1]).outer
            required = {volume for volume, _ in sources}
        volumes = channels.compute_volumes(part.channels, self.scale, slices, required)
        volumes += create_initial_estimates(part.prior, volumes[0].shape, self.label_count, step, self.normalized)
        for spool in self.spools:
            volumes += spool.read_volumes([span.outer for span in (slab, *tile)])
        if part.prior is None or part.mask is None:
            return volumes, None
        return volumes, downsample_blocks(part.mask, step) > 0

    def store_level(self, level: Level, spool: Spool, title: str) -> None:
        """Apply `level` to every block, and write its volumes to `spool`."""
        slabs, tiles, max_concurrency = self._plan_blocks(level.receptive_radius.tolist())
        extractors = [node.classifier.extractor for node in level.nodes] if level.plane == 0 else None

        def score_block(slab: Span, tile: Tile) -> None:
            volumes, active = self._load_state(slab, tile, extractors)
            input_count, inner = len(volumes), tuple(span.inner for span in (slab, *tile))
            active = _restrict_mask(inner, volumes[0].shape, active)
            level.apply_nodes(volumes, self.label_count, active, self.normalized)
            spool.write_volumes([span.core for span in (slab, *tile)], [v[inner] for v in volumes[input_count:]])
            advance()

        with track_progress(title, len(slabs) * len(tiles)) as advance:
            for slab in slabs:
                self._read_window(slab.outer)  # fill the cache before the threads start
                map_parallel(partial(score_block, slab), tiles, max_concurrency=max_concurrency)
        self.spools.append(spool)

    def _finish_tile(self, slab: Span, result: Slab, tile: Tile) -> None:
        """Apply the remaining levels and the forest to one tile, and write it to `result`."""
        model, forest = self.model, self.model.forest
        extractors = None if self.is_single_pass else [forest.extractor] if forest else []
        volumes, active = self._load_state(slab, tile, extractors)
        for level in model.levels[len(self.spools) :]:
            level.apply_nodes(volumes, self.label_count, active, self.normalized)
        coarse = decode_estimates(volumes[1 - self.label_count :], self.normalized)
        if forest:
            forest.refine_in_place(volumes, coarse, _restrict_mask((slab.inner,), volumes[0].shape, active))
        result.fill_tile(tile, coarse[:, slab.inner], model.channels.step)

    def iter_slabs(self, reverse: bool) -> Iterator[Slab]:
        """Run the last pass, and yield each slab at the image's resolution."""
        z_radius, xy_radius = self.model.forest.extractor.receptive_radius if self.model.forest else (0, 0)
        slabs, tiles, max_concurrency = self._plan_blocks((z_radius, xy_radius, xy_radius))
        with track_progress("Labelling", len(slabs)) as advance:
            for slab in slabs[:: -1 if reverse else 1]:
                part = self._read_window(slab.outer).crop((slab.inner, _ALL, _ALL))
                size, step = part.channels.shape[1:], self.model.channels.step
                result = Slab.allocate(size, self.model.values, step, self.probabilities)
                map_parallel(partial(self._finish_tile, slab, result), tiles, max_concurrency=max_concurrency)
                result = result.apply_mask(part, self.model.values)
                del part  # free the window before the result is written
                self._cached.clear()
                yield result
                advance()


def _restrict_mask(box: tuple[slice, ...], shape: Shape, active: np.ndarray | None) -> np.ndarray:
    """Return a mask of `shape` that is True at the `active` pixels (None for all) inside `box`."""
    inside = np.zeros(shape, bool)
    inside[box] = True if active is None else active[box]
    return inside
