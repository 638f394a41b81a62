"""Prepare a training set of few strokes: the tiles that contain them, with pseudo-labels."""

from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import split_evenly
from fusion_engine.boosting.maps.channels import Channels
from fusion_engine.boosting.maps.features import downsample_blocks
from fusion_engine.boosting.model.model import create_initial_estimates
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training.preparation import PreparedPart, downsample_labels, estimate_scales
from fusion_engine.boosting.training.pseudo_labels import add_pseudo_labels
from fusion_engine.core.geometry import Box
from fusion_engine.runtime.pool import map_parallel

_TILE_SIDE = 256  # in working pixels; trades the time per stroke against the unlabelled pixels around it
_MAX_TILES = 48  # bounds time and memory; about as many fit in the training buffers
_CALIBRATION_TILES = 3  # bounds the time to estimate the softsign scales


class FeatureCache:
    """The feature channels of the last training call, by example name and tile.

    The caller must give different images different names.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._entries:
            self._entries[key] = compute()
        value: Value = self._entries[key]
        return value

    def retain_keys(self, keys: Sequence[Hashable]) -> None:
        self._entries = {key: self._entries[key] for key in keys if key in self._entries}


def prepare_strokes(
    examples: Sequence[Example], label_count: int, settings: BoostSettings, cache: FeatureCache | None = None
) -> tuple[list[PreparedPart], Channels, np.ndarray]:
    """Return the parts to train on, the channel parameters and the common intensity scale."""
    step = settings.step or 1
    names: Sequence[Hashable] = [example.name for example in examples] if cache else range(len(examples))
    cache = cache or FeatureCache()
    scale_key = (*names, settings.normalise)
    scales, common = cache.get_or_compute(scale_key, lambda: estimate_scales(examples, settings.normalise))
    selected = _select_tiles(examples, label_count, step)
    tiles = [(examples[index].crop(box), scales[index]) for index, box in selected]
    tile_keys = [(names[index], box, scales[index].tobytes()) for index, box in selected]
    channel_key = (*tile_keys[:_CALIBRATION_TILES], step, settings.has_superpixels)
    volume_keys = [(channel_key, key) for key in tile_keys]
    cache.retain_keys([scale_key, channel_key, *volume_keys])
    channels = cache.get_or_compute(
        channel_key, lambda: Channels.from_examples(tiles[:_CALIBRATION_TILES], step, True, settings.has_superpixels)
    )

    def prepare_tile(index: int) -> PreparedPart:
        tile, scale = tiles[index]
        volumes = cache.get_or_compute(volume_keys[index], lambda: channels.compute_volumes(tile.channels, scale))
        fractions, mask = downsample_labels(tile, label_count, step)
        estimates = create_initial_estimates(None, mask.shape, label_count, step, settings.normalise_scores)
        eligible = None if tile.valid is None else downsample_blocks(tile.valid, step) == 1
        return PreparedPart(volumes + estimates, fractions, mask, None, eligible=eligible)

    parts = map_parallel(prepare_tile, range(len(tiles)))
    return add_pseudo_labels(parts, channels.names[: channels.softsign_scales.size], settings.seed), channels, common


def _select_tiles(examples: Sequence[Example], label_count: int, step: int) -> list[tuple[int, Box]]:
    """Return (example index, box) of the 2D tiles that have strokes: at most _MAX_TILES, and more for a rare label."""
    tiles = []
    for index, example in enumerate(examples):
        assert example.mask is not None
        sides = [split_evenly(size, _TILE_SIDE * step) for size in example.mask.shape[1:]]
        slices = [slice(z, z + 1) for z in np.flatnonzero(example.mask.any(axis=(1, 2))).tolist()]
        tiles += [(index, box) for box in product(slices, *sides) if example.mask[box].any()]
    if len(tiles) <= _MAX_TILES:
        return tiles
    counts = np.array([examples[index].crop(box).count_labels(label_count) for index, box in tiles])
    largest_fractions = np.argsort(-(counts / np.maximum(counts.sum(axis=0), 1)).sum(axis=1), kind="stable")
    return [tiles[index] for index in np.union1d(largest_fractions[:_MAX_TILES], counts.argmax(axis=0))]
