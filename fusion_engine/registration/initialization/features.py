"""Coarse feature maps of local contrast and edges, which vary little with the scanner or a bias field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image
from fusion_engine.imaging.intensity import estimate_robust_range, map_intensities
from fusion_engine.imaging.resampling import rescale_grid, resize_volumes
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.kernels.registration.poses import CHANNELS, POINT_BLOCK, FeatureMap, sample_maps

_NOISE_FLOOR = 0.03  # fraction of the intensity range: weaker contrast is not amplified
_PADDING_COORDINATE = 1e4  # outside any image
_MIN_COVERAGE = 0.25  # the template fades to zero where a smaller fraction of the atlases covers it
# Sigmas are in feature pixels. Wider ones keep larger structures, and remove less of a bias field.
_SLICE_CONTRAST_SIGMAS, _FINE_CONTRAST_SIGMAS, _COARSE_CONTRAST_SIGMAS = (0, 6, 6), (1.1,) * 3, (2.2,) * 3
_SLICE_GAIN_SIGMAS, _SLICE_EDGE_SIGMAS, _VOLUME_EDGE_SIGMAS = (0, 5, 5), (0, 7, 7), (3, 3, 3)
_DIRECTION_SIGMAS = (0, 1.2, 1.2)  # averages out the directions of noise
_TENSOR_SIGMAS, _MIN_TENSOR_TRACE = (0.7,) * 3, 0.1  # of the squared gradients of a volume's contrast along LPS
_CONTRAST_WEIGHT, _EDGE_WEIGHT, _DIRECTION_WEIGHT = 1.3, 1.5, 1.5  # balance the channels in the correlation


@dataclass(frozen=True, eq=False)
class Features:
    """The feature maps of a scan or a template."""

    values: np.ndarray  # float32 (z, y, x, channel)
    grid: Grid
    oriented: bool  # whether the last two channels are the cosine and sine of twice the edge direction

    @cached_property
    def maps(self) -> FeatureMap:
        return FeatureMap(self.values, np.linalg.inv(self.grid.affine), self.oriented)

    def to_structural(self) -> "Features":
        """Return features of the edges alone, which do not depend on which side of an edge is brighter."""
        if self.oriented:
            return replace(self, values=self.values * np.array([0, 1, 1, 1], np.float32))
        gradient = np.stack([_compute_derivative(self.values[..., 1], axis) for axis in range(3)], axis=-1)
        squares = np.square(gradient @ (self.grid.affine[:3, :3] / self.grid.spacing).T.astype(np.float32))
        x, y, z = smooth_gaussian(np.moveaxis(squares, -1, 0), _TENSOR_SIGMAS)
        gain = _DIRECTION_WEIGHT / (x + y + z + _MIN_TENSOR_TRACE)
        channels = gain * (x - y), gain * (x + y - 2 * z) / 3**0.5, self.values[..., 2], self.values[..., 3]
        return replace(self, values=np.stack(channels, axis=-1))

    def sample_points(self, poses: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (pose, point, channel) values, and the (pose, point) coverage: 1 inside the image, 0 outside.

        `poses` map `points`, which come from `pack_points`, to the world coordinates of `grid`.
        """
        values = np.empty((len(poses), points.shape[1], CHANNELS), np.float32)
        coverage = np.empty(values.shape[:2], np.float32)
        sample_maps(self.maps, np.ascontiguousarray(poses), points, values.reshape(len(poses), -1), coverage)
        return values, coverage

    def sample_grid(self, poses: np.ndarray, grid: Grid) -> np.ndarray:
        """Return the (pose, z, y, x, channel) values at every voxel of `grid`."""
        values, _ = self.sample_points(poses, pack_points(list_points(grid)))
        return values[:, : np.prod(grid.shape)].reshape(-1, *grid.shape, CHANNELS)


def average_features(atlases: Sequence[Features], poses: np.ndarray, grid: Grid) -> Features:
    """Build a template: the mean of `atlases` on a `grid` in the template space."""
    points, voxel_count = pack_points(list_points(grid)), int(np.prod(grid.shape))
    total, total_coverage = np.zeros((voxel_count, CHANNELS), np.float32), np.zeros(voxel_count, np.float32)
    for features, pose in zip(atlases, poses):
        values, coverage = features.sample_points(pose[None], points)
        total += values[0, :voxel_count]
        total_coverage += coverage[0, :voxel_count]
    mean = total / np.maximum(total_coverage, max(_MIN_COVERAGE * len(atlases), 1))[:, None]
    return Features(mean.reshape(*grid.shape, CHANNELS), grid, atlases[0].oriented)


def list_points(grid: Grid) -> np.ndarray:
    """Return the (voxel, 3) world positions of the voxels of `grid`."""
    return grid.to_world(np.indices(grid.shape).reshape(3, -1).T)


def pack_points(points: np.ndarray) -> np.ndarray:
    """Convert (point, 3) `points` to the kernel's float32 (3, point), padded to a multiple of `POINT_BLOCK`."""
    packed = np.full((3, len(points) + -len(points) % POINT_BLOCK), _PADDING_COORDINATE, np.float32)
    packed[:, : len(points)] = points.T
    return packed


def resize_image(image: Image, pixel_size: float, slicewise: bool) -> Image:
    """Resize `image` to voxels of `pixel_size` millimetres. `slicewise` keeps the slices."""
    grid = rescale_grid(image.grid, (image.grid.spacing[0] if slicewise else pixel_size, pixel_size, pixel_size))
    return Image(resize_volumes(image.voxels, grid.shape), grid, image.name)


def compute_features(image: Image, pixel_size: float, slicewise: bool) -> Features:
    """Compute the slice or volume features of `image`, downsampled to `pixel_size` millimetres."""
    resampled = resize_image(image, pixel_size, slicewise)
    return compute_2d_features(resampled) if slicewise else _compute_3d_features(resampled)


def compute_2d_features(image: Image) -> Features:
    """Compute the contrast, edge strength and edge direction (two channels) within each slice."""
    voxels = _scale_to_unit_range(image.voxels)
    dy, dx = _compute_derivative(voxels, 1), _compute_derivative(voxels, 2)
    magnitude = np.sqrt(dy**2 + dx**2 + 1e-12)
    gain = 1 / (smooth_gaussian(magnitude, _SLICE_GAIN_SIGMAS) + _NOISE_FLOOR / 2)
    edges = magnitude * gain
    gain *= _DIRECTION_WEIGHT / magnitude
    channels = (
        _CONTRAST_WEIGHT * _compute_contrast(voxels, _SLICE_CONTRAST_SIGMAS),
        _EDGE_WEIGHT * (edges - smooth_gaussian(edges, _SLICE_EDGE_SIGMAS)),
        smooth_gaussian((dy**2 - dx**2) * gain, _DIRECTION_SIGMAS),
        smooth_gaussian(2 * dy * dx * gain, _DIRECTION_SIGMAS),
    )
    return Features(np.stack(channels, axis=-1), image.grid, oriented=True)


def _compute_3d_features(image: Image) -> Features:
    """Compute the contrast at two scales and the edge strength. The fourth channel is zero."""
    voxels = _scale_to_unit_range(image.voxels)
    magnitude = np.sqrt(sum(_compute_derivative(voxels, axis) ** 2 for axis in range(3)))
    edges = magnitude / (smooth_gaussian(magnitude, _VOLUME_EDGE_SIGMAS) + _NOISE_FLOOR / 2)
    fine, coarse = _compute_contrast(voxels, _FINE_CONTRAST_SIGMAS), _compute_contrast(voxels, _COARSE_CONTRAST_SIGMAS)
    channels = fine, coarse, _EDGE_WEIGHT * (edges - smooth_gaussian(edges, _VOLUME_EDGE_SIGMAS)), np.zeros_like(voxels)
    return Features(np.stack(channels, axis=-1), image.grid, oriented=False)


def _compute_contrast(voxels: np.ndarray, sigmas: tuple[float, ...]) -> np.ndarray:
    """Subtract the local mean, and divide by the local standard deviation."""
    detail = voxels - smooth_gaussian(voxels, sigmas)
    return detail / np.sqrt(smooth_gaussian(detail**2, sigmas) + _NOISE_FLOOR**2)


def _scale_to_unit_range(voxels: np.ndarray) -> np.ndarray:
    scaled = np.array(voxels, np.float32, order="C")
    map_intensities(scaled, estimate_robust_range(voxels), (0, 1))
    return scaled


def _compute_derivative(voxels: np.ndarray, axis: int) -> np.ndarray:
    return np.gradient(voxels, axis=axis) if voxels.shape[axis] > 1 else np.zeros_like(voxels)
