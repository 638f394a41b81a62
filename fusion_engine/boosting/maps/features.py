"""Compute ilastik-style features of one image channel on the working grid.

All features are isotropic, so rotating them is equivalent to rotating the image. Smoothing repeats a 3×3 binomial
filter with doubling tap spacing, which approximates a Gaussian at a constant cost per scale.
"""

from collections.abc import Iterator

import numpy as np

from fusion_engine.boosting.maps.buffer import FeatureBuffer
from fusion_engine.boosting.maps.compiled import MAXIMUM, MINIMUM, channel_kernels

FEATURE_RADIUS = 40  # upper bound on the receptive field radius of any feature
SUPERPIXEL_BLOCK = 64  # no superpixel crosses the lines of this grid

_MARGIN = 8  # the largest tap spacing
_INTENSITY_LIMIT = 1000  # bound on normalized intensities, so that a hot pixel cannot overflow its neighbours
_MIN_CONTRAST = 0.1  # added to the local range, so that flat regions do not amplify noise
_SPACINGS = (1, 2, 4, 8)
_TEXTURE_SPACINGS = {0: (1, 2, 4), 1: (1, 2, 4), 2: (2, 4, 8)}  # 0 is finer than the working grid
_DERIVATIVES = ("gradient", "larger curvature", "smaller curvature", "Laplacian")
_TEXTURES = ("larger structure", "smaller structure", "relative coherence", "energy", "relative lines", "relative skew")
_CONTRASTS = ("relative height", "relative gradient", "above background", "below background")

# Training selects channels by these names, so a change to one changes the trained models.
RELATIVE_PREFIX = "relative"  # channels that an intensity gain does not change
INTENSITY_PREFIXES = ("intensity", "smoothed")  # channels that an intensity offset changes
EDGE_PREFIXES = ("gradient", "larger structure", "relative gradient")  # channels that peak on a step edge
COARSE_SUFFIXES = (" 4", " 8")  # channels of the two largest scales
PIXEL_CHANNELS = ("intensity", "smoothed 1")  # channels that have almost no spatial context
NEAR_CHANNELS = ("smoothed 1",)  # also read in the neighbouring slices at the first two distances
FAR_CHANNELS = ("smoothed 4", "energy 0", "energy 1", "energy 2")  # also read at the second distance

# Map indices in the float buffer. `compute_derivatives` writes the _DERIVATIVES, then six _PRODUCTS.
_IMAGE, _SMOOTH_1, _SMOOTH_2, _LOW, _HIGH, _EDGE, _SCRATCH, _DERIVED = range(8)
_PRODUCTS = _DERIVED + len(_DERIVATIVES)
_MAP_COUNT = _PRODUCTS + len(_TEXTURES)

type MapIterator = Iterator[tuple[FeatureBuffer, int]]


def _pad_to_even(values: np.ndarray) -> np.ndarray:
    """Pad the last two axes to even lengths by repeating the edge."""
    padding = [(0, 0)] * (values.ndim - 2) + [(0, size % 2) for size in values.shape[-2:]]
    return np.pad(values, padding, "edge") if np.any(padding) else values


def downsample_by_two(values: np.ndarray) -> np.ndarray:
    """Return the float32 means of 2×2 blocks of the last two axes."""
    values = _pad_to_even(values)
    rows = np.add(values[..., ::2, :], values[..., 1::2, :], dtype=np.float32)
    means = rows[..., ::2] + rows[..., 1::2]
    means *= 0.25
    return means


def downsample_blocks(values: np.ndarray, step: int) -> np.ndarray:
    """Return the float32 means of `step`×`step` blocks of the last two axes; `step` is a power of two."""
    return np.asarray(values, np.float32) if step == 1 else downsample_blocks(downsample_by_two(values), step // 2)


def list_feature_names(features: bool, step: int) -> list[str]:
    """List the channel names in the order of `iter_feature_maps`."""
    if not features:
        return ["intensity"]
    names = ["intensity", *(f"{name} 0" for name in _DERIVATIVES + _TEXTURES if step > 1)]
    for spacing in _SPACINGS:
        textures = _TEXTURES if spacing in _TEXTURE_SPACINGS else ()
        names += [f"{name} {spacing}" for name in ("smoothed", *_DERIVATIVES, *textures)]
    return [*names, *_CONTRASTS]


def _unpack_buffer(buffer: FeatureBuffer) -> tuple[np.ndarray, int, int]:
    return buffer.maps, buffer.margin, buffer.width


def _iter_derivatives(buffer: FeatureBuffer, scale: int) -> MapIterator:
    """Yield the derivative maps and, at the finer scales, compute and yield the texture maps."""
    yield from ((buffer, index) for index in range(_DERIVED, _PRODUCTS))
    if scale in _TEXTURE_SPACINGS:
        channel_kernels.fill_float_margins(*_unpack_buffer(buffer), _PRODUCTS, _MAP_COUNT)
        # Each local mean is written one map below its product; the derivatives there are no longer needed.
        for index in range(_PRODUCTS, _MAP_COUNT):
            chain = (index, index - 1, _SCRATCH, index - 1)
            for operands in zip(chain, chain[1:], _TEXTURE_SPACINGS[scale]):
                channel_kernels.smooth_map(*_unpack_buffer(buffer), *operands)
        channel_kernels.compute_texture(buffer.maps, buffer.margin, _PRODUCTS - 1, _PRODUCTS - 1)
        yield from ((buffer, index - 1) for index in range(_PRODUCTS, _MAP_COUNT))


def _compute_envelope(buffer: FeatureBuffer, source: int, target: int, kind: int) -> None:
    """Write the MAXIMUM or MINIMUM of map `source` over 29×29 pixels to map `target`."""
    for start, end, spacing in ((source, target, 2), (target, _SCRATCH, 4), (_SCRATCH, target, 8)):
        channel_kernels.pool_floats(*_unpack_buffer(buffer), start, end, kind, spacing)


def _iter_contrasts(buffer: FeatureBuffer) -> MapIterator:
    """Compute and yield the _CONTRASTS maps."""
    _compute_envelope(buffer, _SMOOTH_1, _LOW, MINIMUM)
    _compute_envelope(buffer, _SMOOTH_1, _HIGH, MAXIMUM)
    image, low, high, edge, out = (buffer.maps[:, p] for p in (_SMOOTH_1, _LOW, _HIGH, _EDGE, _SCRATCH))
    contrast = high - low + np.float32(_MIN_CONTRAST)
    for values in (image - (high + low) / 2, edge):
        np.divide(values, contrast, out=out)
        yield buffer, _SCRATCH
    for envelope, kind in ((_LOW, MAXIMUM), (_HIGH, MINIMUM)):  # an opening, then a closing
        _compute_envelope(buffer, envelope, _DERIVED, kind)
        channel_kernels.smooth_map(*_unpack_buffer(buffer), _DERIVED, _SCRATCH, 4)
        np.subtract(image, out, out=out)
        yield buffer, _SCRATCH


def _normalize_to_buffer(values: np.ndarray, scale: np.ndarray, map_count: int) -> FeatureBuffer:
    """Create a float buffer whose first map is `values`, normalized by `scale` (center, spread)."""
    buffer = FeatureBuffer(values.shape, map_count, _MARGIN, np.float32)
    with np.errstate(over="ignore"):
        np.clip((values - scale[0]) / scale[1], -_INTENSITY_LIMIT, _INTENSITY_LIMIT, out=buffer[_IMAGE])
    channel_kernels.fill_float_margins(*_unpack_buffer(buffer), _IMAGE, _IMAGE + 1)
    return buffer


def iter_feature_maps(image: np.ndarray, scale: np.ndarray, step: int, features: bool) -> MapIterator:
    """Yield (buffer, map index) for each feature of a (z, y, x) image; a map is valid until the next is requested."""
    finer = downsample_blocks(image, max(1, step // 2))
    buffer = _normalize_to_buffer(downsample_by_two(finer) if step > 1 else finer, scale, _MAP_COUNT if features else 1)
    yield buffer, _IMAGE
    if not features:
        return
    if step > 1:  # derivatives at twice the resolution capture texture that the working grid loses
        derived_count = _MAP_COUNT - _DERIVED
        fine = _normalize_to_buffer(_pad_to_even(finer), scale, 2 + derived_count)
        channel_kernels.smooth_map(*_unpack_buffer(fine), _IMAGE, _SMOOTH_1, 1)
        channel_kernels.compute_derivatives(fine.maps, _MARGIN, _SMOOTH_1, 2, 1)
        for index in range(derived_count):
            channel_kernels.downsample_map(fine.maps, buffer.maps, _MARGIN, 2 + index, _DERIVED + index)
        del fine
        yield from _iter_derivatives(buffer, 0)
    levels = (_IMAGE, _SMOOTH_1, _SMOOTH_2, _LOW, _HIGH)
    for source, target, spacing in zip(levels, levels[1:], _SPACINGS):
        channel_kernels.smooth_map(*_unpack_buffer(buffer), source, target, spacing)
        yield buffer, target
        channel_kernels.compute_derivatives(buffer.maps, _MARGIN, target, _DERIVED, spacing)
        if spacing == 1:
            buffer.maps[:, _EDGE] = buffer.maps[:, _DERIVED]
        yield from _iter_derivatives(buffer, spacing)
    yield from _iter_contrasts(buffer)
