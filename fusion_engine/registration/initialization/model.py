"""The entry points of initialisation: prepare the atlases, then find a target's initial transforms.

The atlases share one template space, so a target is searched once however many atlases there are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fusion_engine.core.images import Scan
from fusion_engine.core.orientation import Reordering, find_canonical_reordering
from fusion_engine.imaging.masks import compute_valid_mask, fill_invalid_voxels
from fusion_engine.registration.initialization.landmarks import Landmarks, fit_landmarks
from fusion_engine.registration.initialization.stack.atlas import StackAtlas, summarize_stack
from fusion_engine.registration.initialization.stack.initializer import StackInitializer
from fusion_engine.registration.initialization.volume.atlas import VolumeAtlas, summarize_volume
from fusion_engine.registration.initialization.volume.initializer import VolumeInitializer
from fusion_engine.registration.settings import DEFAULT_SETTINGS, RegistrationSettings
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel

MIN_INITIALIZATION_SCORE = 0.68  # a lower score marks the result as suspect: noise and other anatomy fall below it
_REFLECTION_MARGIN = 1.1  # the similarity ratio that a reflection needs to override the header and the landmarks
_MIN_BASELINE = 0.1  # keeps the score bounded when the atlases hardly resemble each other
_MASK_MARGIN = 4  # in the finest spacing: a tight mask would hide the edges that locate the structure
_MIN_THICKNESS_RATIO = 1.2  # to the spacing along z: a smaller excess does not make another axis the slice axis

type Initializer = StackInitializer | VolumeInitializer


@dataclass(frozen=True, eq=False)
class InitialTransforms:
    """The initial transform from a target to each candidate atlas."""

    transforms: np.ndarray  # (candidate, 4, 4): target LPS millimetres to atlas LPS millimetres
    score: float  # about 1 if the target matches the atlases as well as they match each other


@dataclass(frozen=True, eq=False)
class InitializationModel:
    """A compact summary of each atlas, independent of the others. Either `stacks` or `volumes` is empty."""

    stacks: list[StackAtlas]
    volumes: list[VolumeAtlas]
    landmarks: list[Landmarks | None]
    is_structural: bool = False  # see `Features.to_structural`
    _cache: dict[tuple[int, ...], Initializer] = field(default_factory=dict)

    @property
    def summaries(self) -> Sequence[StackAtlas | VolumeAtlas]:
        return self.stacks or self.volumes

    def to_structural(self) -> "InitializationModel":
        """Return the model that compares edges only. A stack's template then ignores the target's contrast channel."""
        stacks, volumes = [atlas.to_structural() for atlas in self.stacks], [a.to_structural() for a in self.volumes]
        return InitializationModel(stacks, volumes, self.landmarks, is_structural=True)

    def get_initializer(self, candidates: Sequence[int]) -> Initializer:
        """Return the initializer for the atlas indices `candidates`. Only the most recent one is cached."""
        key = tuple(candidates)
        if (initializer := self._cache.get(key)) is None:
            if self.stacks:
                initializer = StackInitializer([self.stacks[index] for index in key])
            else:
                initializer = VolumeInitializer([self.volumes[index] for index in key], self.is_structural)
            self._cache.clear()
            self._cache[key] = initializer
        return initializer


def is_mostly_slicewise(atlases: Sequence[Scan], settings: RegistrationSettings) -> bool:
    """Return whether `settings` treat more than half of `atlases` as stacks of slices."""
    return 2 * sum(settings.is_slicewise(atlas.grid) for atlas in atlases) > len(atlases)


def check_labeled(atlases: Sequence[Scan]) -> None:
    """Raise `InputError` if one of `atlases` has no labelled voxel inside its mask."""
    for atlas in atlases:
        if atlas.labels is None or not atlas.labels.indices[... if atlas.mask is None else atlas.mask].any():
            raise InputError(f"{atlas.image.name}: the atlas {atlas.id} has no labelled voxel")


def prepare_initialization(
    atlases: Sequence[Scan], settings: RegistrationSettings = DEFAULT_SETTINGS
) -> InitializationModel:
    """Summarise `atlases` for `find_initial_transforms`. Their labels must cover the same anatomy."""
    check_labeled(atlases)
    atlases = [replace(atlas, mask=None) for atlas in atlases]  # a mask limits the labels, not the intensities
    landmarks = [_get_landmarks(atlas) for atlas in atlases]
    if is_mostly_slicewise(atlases, settings):
        return InitializationModel(map_parallel(lambda a: summarize_stack(_preprocess_scan(a)), atlases), [], landmarks)
    return InitializationModel([], map_parallel(lambda a: summarize_volume(_preprocess_scan(a)), atlases), landmarks)


def find_initial_transforms(
    frames: Sequence[Scan], model: InitializationModel, candidates: Sequence[int]
) -> InitialTransforms:
    """Align one subject's `frames`, which share a grid, with the atlases whose indices are in `candidates`.

    Landmarks are used if a frame and every candidate have them.
    """
    target_landmarks = next(filter(None, map(_get_landmarks, frames)), None)
    frames = [_preprocess_scan(replace(frame, labels=None)) for frame in frames]
    initializer = model.get_initializer(candidates)
    atlas_landmarks = [landmarks for index in candidates if (landmarks := model.landmarks[index])]
    if target_landmarks and len(atlas_landmarks) == len(candidates):
        transforms, similarity = _align_by_landmarks(frames, initializer, target_landmarks, atlas_landmarks)
    else:
        transforms, similarity = initializer.find_transforms(frames)
    return InitialTransforms(transforms, similarity / max(initializer.baseline, _MIN_BASELINE))


def _align_by_landmarks(
    frames: Sequence[Scan], initializer: Initializer, target: Landmarks, atlases: Sequence[Landmarks]
) -> tuple[np.ndarray, float]:
    """Return the transforms and their similarity. Coplanar landmarks cannot reveal a reflection, so the image does."""

    def fit_and_score(mirrored: bool) -> tuple[np.ndarray, float]:
        transforms = np.array([fit_landmarks(target, atlas, mirrored) for atlas in atlases])
        poses = np.linalg.solve(transforms, initializer.poses)
        median_index = np.abs(poses - np.median(poses, axis=0)).sum(axis=(1, 2)).argmin()
        return transforms, initializer.score_pose(frames, poses[median_index])

    direct = fit_and_score(False)
    if not initializer.allows_reflection:
        return direct
    reflected = fit_and_score(True)
    return reflected if reflected[1] > _REFLECTION_MARGIN * direct[1] else direct


def _get_landmarks(scan: Scan) -> Landmarks | None:
    return Landmarks(scan.landmarks, _order_slices_first(scan).grid, scan.image.name) if scan.landmarks else None


def _order_slices_first(scan: Scan) -> Reordering:
    """Return the reordering to canonical orientation, except that even moderately thick slices come first."""
    canonical = find_canonical_reordering(scan.grid)
    slice_axis = int(np.argmax(np.multiply(canonical.grid.spacing, (_MIN_THICKNESS_RATIO, 1, 1))))
    if scan.grid.slice_axis is not None or slice_axis == 0:
        return canonical
    order = canonical.order[slice_axis:] + canonical.order[:slice_axis]
    return Reordering.from_axes(scan.grid, order, tuple((axis - slice_axis) % 3 for axis in canonical.flipped))


def _preprocess_scan(scan: Scan) -> Scan:
    """Keep the first modality, put its slices first, and fill ignored voxels so that they form no edges."""
    reordering = _order_slices_first(scan)
    if scan.mask is not None:
        from scipy.ndimage import maximum_filter

        radius = np.rint(_MASK_MARGIN * min(scan.grid.spacing) / np.array(scan.grid.spacing))
        scan = replace(scan, mask=maximum_filter(scan.mask, (2 * radius + 1).astype(int).tolist()))
    voxels = fill_invalid_voxels(scan.image.voxels[None], compute_valid_mask(scan))[0]
    image = reordering.reorder_image(replace(scan.image, voxels=voxels, valid=None))
    labels = None if scan.labels is None else reordering.reorder_labels(scan.labels)
    return replace(scan, channels=(image,), labels=labels, mask=None)
