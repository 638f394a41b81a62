"""Tell separate images from the slices of a stack, by their content."""

from functools import cache

import numpy as np

from fusion_engine.core.volume import SliceStream

_MAX_PAIRS = 5  # of adjacent slices that are compared; bounds the time
_COARSE_SIDE, _MIN_BLOCK, _MIN_SIDE = 64, 4, 48  # blocks average the noise; a smaller image has too few of them
_MIN_STRUCTURE = 0.3  # the correlation of adjacent blocks; an image with less is noise, and no evidence
_MAX_REPEAT_FRACTION = 0.9  # of the non-zero pixels equal their neighbour in a label map, whose slices may be sparse
_MAX_CLASSES = 8  # so few values are labels too, however thin their regions
_MIN_CORRELATION = 0.1  # separate fields of nuclei or tissue have up to 0.03, and every eighth EM slice has 0.3


def are_slices_unrelated(slices: SliceStream) -> bool:
    """Test whether adjacent slices have structure, but none in common. Edges are compared, as shading is shared."""
    if len(slices) < 2 or min(slices.metadata.grid.shape[1:]) < _MIN_SIDE:
        return False
    read_edges = cache(lambda index: _compute_edges(slices.read_slice(index)))
    pair_count = min(_MAX_PAIRS, len(slices) - 1)
    indices = ((np.arange(pair_count) + 0.5) * (len(slices) - 1) / pair_count).astype(int).tolist()
    pairs = [(read_edges(index), read_edges(index + 1)) for index in indices]
    correlations = [_correlate(a, b) for a, b in pairs if a is not None and b is not None]
    return bool(correlations and np.median(correlations) < _MIN_CORRELATION)


def _compute_edges(channels: np.ndarray) -> np.ndarray | None:
    """Return the differences of adjacent block means; None for noise, a label map or a constant slice."""
    plane = np.nan_to_num(channels.sum(axis=0, dtype=np.float32), posinf=0, neginf=0)
    is_set = plane[:, 1:] != 0
    if np.count_nonzero(is_set & (plane[:, 1:] == plane[:, :-1])) >= _MAX_REPEAT_FRACTION * np.count_nonzero(is_set):
        return None
    if len(np.unique(plane[::_MIN_BLOCK, ::_MIN_BLOCK])) <= _MAX_CLASSES:
        return None
    block = max(_MIN_BLOCK, min(plane.shape) // _COARSE_SIDE)
    height, width = (side // block for side in plane.shape)
    means = plane[: height * block, : width * block].reshape(height, block, width, block).mean(axis=(1, 3), dtype=float)
    if _correlate(means[1:], means[:-1]) < _MIN_STRUCTURE:
        return None
    # Second differences remove the smooth shading.
    return np.concatenate([np.diff(means, 2, axis).ravel() for axis in range(2)])


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) or 1))
