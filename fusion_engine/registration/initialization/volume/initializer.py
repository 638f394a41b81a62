"""Locate the atlases' anatomy in a volume: a coarse search, then an affine refinement at finer resolution."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from fusion_engine.core.geometry import Grid, compute_index_matrix
from fusion_engine.core.images import Image, Scan
from fusion_engine.imaging.resampling import resample_volumes
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.registration.affines import compute_box_around, compute_corners, make_affine, transform_points
from fusion_engine.registration.initialization.features import Features, average_features, compute_features, list_points
from fusion_engine.registration.initialization.pose_optimizer import PoseOptimizer
from fusion_engine.registration.initialization.volume.atlas import FeatureCrop, VolumeAtlas
from fusion_engine.registration.initialization.volume.search import SEARCH_POSES, search_translations
from fusion_engine.runtime.pool import map_parallel

_STEP_COUNT, _MAX_STEP_PIXELS = 12, 1.5  # longer steps would leave the range in which the Jacobian holds
_REGULARIZATION = 0.002  # weak: it only restrains parameters that the image does not determine
_TARGET_TRIALS, _ATLAS_TRIALS = 6, 2  # poses that are refined: trades robustness against run time
_MIN_WEIGHT = 0.1  # fraction of the maximum weight: voxels with less are skipped, for speed
_MAX_PIXEL_RATIO = 3  # with a coarser first level, its error exceeds a step, so the fine level is searched too
# The coarse scale can be wrong if only the target or only the atlases have a skull, so several are refined.
_SCALINGS = np.array([make_affine(scale * np.eye(3)) for scale in 1.14 ** np.arange(-2, 3)])
_LABEL_SIGMAS, _LABEL_GAIN = (2, 2, 2), 3  # pixels, and a gain that gives the edges around the labels full weight
_BORDER_SIGMAS = (2.5, 2.5, 2.5)  # pixels: the width of the border that is down-weighted
_BORDER_LEVEL, _BORDER_RAMP, _MIN_BORDER_WEIGHT = 0.6, 0.4, 0.05  # the weight rises from just inside the boundary
_INTERIOR_LEVEL, _BULKY_FRACTION = 0.85, 0.25  # labels with this much interior can be matched without their border


class _TemplateLevel:
    """The template at one resolution, with a weight for each voxel and an optimizer of 12 affine parameters."""

    def __init__(self, template: Features, weights: np.ndarray) -> None:
        self.grid, self.pixel_size = template.grid, template.grid.spacing[0]
        self.weighted_template = replace(template, values=template.values * weights[..., None])
        mask = weights.ravel() > _MIN_WEIGHT * weights.max()
        points = list_points(self.grid)[mask]
        radius = np.append(2 * np.sqrt(np.mean(points**2, axis=0)) + self.pixel_size, 1)
        basis = np.zeros((12, 4, 4))
        for matrix, (row, column) in zip(basis, product(range(3), range(4))):
            matrix[row, column] = _MAX_STEP_PIXELS * self.pixel_size / radius[column]
        self.optimizer = PoseOptimizer(template, points, weights.ravel()[mask], basis, _REGULARIZATION)

    def find_best_pose(self, features: Features, poses: np.ndarray) -> tuple[np.ndarray, float]:
        return self.optimizer.find_best_pose(features, poses, _STEP_COUNT)

    def align_crops(self, crops: Sequence[FeatureCrop], poses: np.ndarray) -> np.ndarray:
        """Refine the (crop, trial, 4, 4) `poses`, and return the best one for each of `crops`."""

        def align_crop(index: int) -> np.ndarray:
            features, trials = crops[index].features, poses[index]
            if len(trials) > _ATLAS_TRIALS:
                trials = trials[np.argsort(-self.optimizer.score_poses(features, trials))[:_ATLAS_TRIALS]]
            return self.find_best_pose(features, trials)[0]

        return np.array(map_parallel(align_crop, range(len(crops))))


class VolumeInitializer:
    """The templates of a set of volume atlases, and the search for them. See `StackInitializer` for the attributes."""

    allows_reflection = False

    def __init__(self, atlases: Sequence[VolumeAtlas], is_structural: bool = False) -> None:
        self._is_structural = is_structural  # whether the features of `atlases` are, so that a target's must be too
        coarse, fine = [atlas.coarse for atlas in atlases], [atlas.fine for atlas in atlases]
        centroids = np.array([atlas.centroid for atlas in atlases])
        poses = np.array([make_affine(np.eye(3), centroid) for centroid in centroids])
        poses = _build_coarse_level(coarse[:1], poses[:1]).align_crops(coarse, poses[:, None] @ SEARCH_POSES)
        poses = _center_poses(poses, centroids)
        poses = _center_poses(_build_coarse_level(coarse, poses).align_crops(coarse, poses[:, None]), centroids)
        self._coarse = _build_coarse_level(coarse, poses)
        poses[:, :3, 3] = centroids
        poses = _center_poses(_build_fine_level(atlases, poses).align_crops(fine, poses[:, None]), centroids)
        self.poses, self._fine = poses, _build_fine_level(atlases, poses)
        features, subjects = [crop.features for crop in fine], [atlas.subject for atlas in atlases]
        self.baseline = self._fine.optimizer.compute_baseline(features, poses, subjects)

    def find_transforms(self, frames: Sequence[Scan]) -> tuple[np.ndarray, float]:
        """Return the transform to each atlas, and the correlation of `frames` with the template."""
        image = _sum_frames(frames)
        features = self._compute_features(image, self._coarse)
        trials = search_translations(self._coarse.weighted_template, features, SEARCH_POSES, _TARGET_TRIALS)
        pose, similarity = self._refine_pose(image, self._coarse.find_best_pose(features, trials)[0])
        return self.poses @ np.linalg.inv(pose), similarity

    def score_pose(self, frames: Sequence[Scan], pose: np.ndarray) -> float:
        """Return the highest correlation of `frames` with the template near `pose`."""
        return self._refine_pose(_sum_frames(frames), pose)[1]

    def _compute_features(self, image: Image, level: _TemplateLevel) -> Features:
        features = compute_features(image, level.pixel_size, slicewise=False)
        return features.to_structural() if self._is_structural else features

    def _refine_pose(self, image: Image, pose: np.ndarray) -> tuple[np.ndarray, float]:
        """Optimise `pose` at the fine level, on a crop of `image`. Return it with its correlation."""
        corners = image.grid.to_index(transform_points(pose, compute_corners(self._fine.grid)))
        radius = np.ptp(corners, axis=0) / 2 * image.grid.spacing + self._coarse.pixel_size
        cropped = image.crop(compute_box_around(image.grid, corners.mean(axis=0), radius))
        features = self._compute_features(cropped, self._fine)
        poses = pose @ _SCALINGS
        if self._coarse.pixel_size > _MAX_PIXEL_RATIO * self._fine.pixel_size:
            poses = np.concatenate([poses, search_translations(self._fine.weighted_template, features, pose[None], 1)])
        return self._fine.find_best_pose(features, poses)


def _sum_frames(frames: Sequence[Scan]) -> Image:
    first, *others = (frame.image for frame in frames)
    return replace(first, voxels=sum((image.voxels for image in others), first.voxels))


def _center_poses(poses: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Redefine the template space so that the mean linear part is the identity and the mean centroid the origin."""
    origin = np.mean([transform_points(np.linalg.inv(pose), centroid) for pose, centroid in zip(poses, centroids)], 0)
    return poses @ make_affine(np.linalg.inv(poses[:, :3, :3].mean(axis=0)), origin)


def _build_template(crops: Sequence[FeatureCrop], poses: np.ndarray) -> Features:
    """Average `crops` on a grid with their median extent and pixel size."""
    pixel_size = float(np.median([crop.pixel_size for crop in crops]))
    corners = np.array([compute_corners(crop.features.grid) - pose[:3, 3] for crop, pose in zip(crops, poses)])
    low, high = np.median(corners.min(axis=1), axis=0), np.median(corners.max(axis=1), axis=0)
    depth, height, width = (np.rint((high - low) / pixel_size).astype(int) + 1)[::-1].tolist()
    grid = Grid((depth, height, width), make_affine(pixel_size * np.eye(3)[::-1], low))
    return average_features([crop.features for crop in crops], poses, grid)


def _build_coarse_level(crops: Sequence[FeatureCrop], poses: np.ndarray) -> _TemplateLevel:
    template = _build_template(crops, poses)
    return _TemplateLevel(template, np.ones(template.grid.shape, np.float32))


def _build_fine_level(atlases: Sequence[VolumeAtlas], poses: np.ndarray) -> _TemplateLevel:
    """Weight the voxels near the labels, except the border of an erased background or of bulky labels.

    A target may have no edge at that border, or the wrong one, such as its skull.
    """
    template = _build_template([atlas.fine for atlas in atlases], poses)
    grid = template.grid
    counts = np.zeros((2, *grid.shape), np.float32)
    for atlas, pose in zip(atlases, poses):
        matrix = compute_index_matrix(grid, atlas.fine.features.grid, pose)
        counts += [resample_volumes(mask, matrix, grid.shape) for mask in (atlas.labeled, atlas.foreground)]
    labeled = smooth_gaussian(counts[0], _LABEL_SIGMAS) + 1e-12
    foreground = smooth_gaussian(counts[1] / len(atlases), _BORDER_SIGMAS)
    if np.sum(labeled > _INTERIOR_LEVEL * len(atlases)) > _BULKY_FRACTION * np.sum(labeled > len(atlases) / 2):
        foreground = np.minimum(foreground, smooth_gaussian(counts[0] / len(atlases), _BORDER_SIGMAS))
    interior = np.square(np.clip((foreground - _BORDER_LEVEL) / _BORDER_RAMP, _MIN_BORDER_WEIGHT, 1))
    return _TemplateLevel(template, np.minimum(_LABEL_GAIN * labeled / labeled.max(), 1) * interior)
