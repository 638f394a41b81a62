"""The summary of a thick-slice or 2D atlas that initialisation uses, and grids in the template space."""

from dataclasses import dataclass, replace

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, Scan
from fusion_engine.registration.affines import compute_box_around, make_affine, make_stack_to_world, transform_points
from fusion_engine.registration.initialization.features import Features, compute_2d_features, list_points, resize_image

PIXELS_PER_UNIT = 8  # the resolution of the features: trades precision against run time
CONTEXT_RADIUS = 3.3  # template units: how much surrounding tissue helps to locate the anatomy
_MAX_DISK_RADIUS = CONTEXT_RADIUS - 0.2  # keeps the sample points inside the template
_MOMENT_POINTS = 4000  # enough to estimate the labels' centroid and covariance
_MAX_UNITS_PER_SIDE = 20  # a lower bound on the unit, so that a tiny structure is located by its surroundings


@dataclass(frozen=True, eq=False)
class StackAtlas:
    """An atlas at the resolution of the features."""

    pose: np.ndarray  # centres the labels, and scales their depth to ±1 and their radius to 1
    half_depth: float  # of the labels, in millimetres
    radius: float  # the labels' in-plane RMS radius, in millimetres
    image: Image  # downsampled, not cropped
    features: Features  # cropped around the labels
    labels: np.ndarray  # on the grid of `features`
    margins: tuple[float, float]  # millimetres of the stack before and after the labels
    subject: str | None
    phase: str | None

    @property
    def is_2d(self) -> bool:
        return self.image.grid.shape[0] == 1

    def to_structural(self) -> "StackAtlas":
        return replace(self, features=self.features.to_structural())

    def sample_labels(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest label index at each of the (point, 3) `points`, which `pose` maps to LPS."""
        indices = np.rint(self.features.grid.to_index(transform_points(self.pose, points))).astype(int)
        return self.labels[*indices.clip(0, np.subtract(self.labels.shape, 1)).T]


def summarize_stack(scan: Scan) -> StackAtlas:
    """Summarise a labelled `scan` that has its slices along the first axis."""
    assert scan.labels is not None
    grid, labels = scan.grid, scan.labels.indices
    stack_pose, margins = _compute_label_pose(labels, grid)
    pose, half_depth, radius = make_stack_to_world(grid) @ stack_pose, stack_pose[0, 0], stack_pose[1, 1]
    image = resize_image(scan.image, radius / PIXELS_PER_UNIT, slicewise=True)
    box_radius = np.array([2 * half_depth, *(CONTEXT_RADIUS * radius + np.abs(stack_pose[1:3, 0]))])
    box = compute_box_around(image.grid, image.grid.to_index(pose[:3, 3]), box_radius)
    nearest = [
        ((np.arange(count)[extent] + 0.5) * size / count).astype(int)
        for extent, size, count in zip(box, grid.shape, image.grid.shape)
    ]
    features, box_labels = compute_2d_features(image.crop(box)), labels[np.ix_(*nearest)]
    return StackAtlas(pose, half_depth, radius, image, features, box_labels, margins, scan.subject, scan.phase)


def _compute_label_pose(labels: np.ndarray, grid: Grid) -> tuple[np.ndarray, tuple[float, float]]:
    """Return the pose from the labels' moments, in millimetres along the grid's axes, and the stack's margins."""
    labeled = np.flatnonzero(labels != 0)
    subsample = np.append(labeled[:: len(labeled) // _MOMENT_POINTS | 1], labeled[-1])
    points = np.transpose(np.unravel_index(subsample, grid.shape)) * grid.spacing
    first, last = points[0, 0], points[-1, 0]
    half_depth, middle = (last - first + grid.spacing[0]) / 2, (first + last) / 2
    mean = points.mean(axis=0)
    covariance = (points - mean).T @ (points - mean) / len(points)
    shear = covariance[0, 1:] / (covariance[0, 0] + grid.spacing[0] ** 2 / 12)  # plus the variance within a slice
    side = np.sqrt(np.prod(grid.shape[1:]) * np.prod(grid.spacing[1:]))
    radius = max(np.sqrt(np.trace(covariance[1:, 1:]) - shear @ covariance[0, 1:]), side / _MAX_UNITS_PER_SIDE)
    linear = np.diag([half_depth, radius, radius])
    linear[1:, 0] = shear * half_depth
    center = np.array([middle, *(mean[1:] + shear * (middle - mean[0]))])
    return make_affine(linear, center), (first, (len(labels) - 1) * grid.spacing[0] - last)


def make_centered_grid(plane_count: int, plane_step: float, half_width: int, pixel_size: float) -> Grid:
    """Return a grid of square planes, centred on the origin of the template space."""
    steps = np.array([plane_step, pixel_size, pixel_size])
    shape = plane_count, 2 * half_width + 1, 2 * half_width + 1
    return Grid(shape, make_affine(np.diag(steps), -steps * np.subtract(shape, 1) / 2))


def make_disk_points(depths: np.ndarray, sigma: float, stride: float) -> tuple[np.ndarray, np.ndarray]:
    """Return points `stride` pixels apart on a disk at each of `depths`, and Gaussian weights of width `sigma`."""
    step, radius = stride / PIXELS_PER_UNIT, min(_MAX_DISK_RADIUS, 2 * sigma)
    plane = list_points(make_centered_grid(1, 1, int(radius / step), step))
    plane = plane[np.linalg.norm(plane, axis=1) <= radius]
    points = (plane + np.outer(depths, (1, 0, 0))[:, None]).reshape(-1, 3)
    return points, np.exp(-0.5 * np.square(points[:, 1:] / sigma).sum(axis=1)).astype(np.float32)
