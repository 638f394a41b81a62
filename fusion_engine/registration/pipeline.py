"""The registration pipeline: initialise, select the most similar atlases and warp them onto the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fusion_engine.core.geometry import Box
from fusion_engine.core.images import Scan
from fusion_engine.registration.atlases import NO_DISPLACEMENT, AlignedAtlas, Atlas, prepare_atlas
from fusion_engine.registration.deformation.groupwise import GroupwiseDeformation
from fusion_engine.registration.depth_matching import match_depths
from fusion_engine.registration.initialization import model
from fusion_engine.registration.label_completion import complete_labels
from fusion_engine.registration.normalization import IntensityNormalizer
from fusion_engine.registration.region import compute_label_box, mask_near_labels
from fusion_engine.registration.selection import select_atlases
from fusion_engine.registration.settings import DEFAULT_SETTINGS, RegistrationSettings
from fusion_engine.registration.skull_stripping import strip_skull
from fusion_engine.registration.target import TargetCrop, crop_target
from fusion_engine.registration.transforms import AtlasTransform, Deformation
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

if TYPE_CHECKING:
    from fusion_engine.registration.deformation.simpleitk import SimpleItkDeformation

_MAX_CONCURRENT_VOXELS = 14_000_000  # bounds peak memory: warping an atlas takes several times its result's size
_DEPTH_ROUNDS = 2  # the second starts from better in-plane transforms


@dataclass(frozen=True, eq=False)
class AtlasSet:
    """The atlases, prepared once for any number of targets."""

    atlases: tuple[Atlas, ...]
    initialization: model.InitializationModel


@dataclass(frozen=True, eq=False)
class WarpedAtlases:
    """The selected atlases on the target's grid: the input of label fusion."""

    box: Box  # the part of the target's grid that the arrays cover
    target: np.ndarray  # float32 (modality, z, y, x)
    images: np.ndarray  # float32 (atlas, modality, z, y, x), in the target's intensities
    labels: np.ndarray  # label indices (atlas, z, y, x)
    selected: np.ndarray  # indices into `AtlasSet.atlases`, most similar first
    similarity: np.ndarray  # per atlas: NMI with the target around the labels, after deformation
    known: np.ndarray | None = None  # bool (atlas, z, y, x): where each atlas is labelled; None for everywhere
    annotated_indices: tuple[tuple[int, ...] | None, ...] = ()  # per atlas: as `Atlas.annotated_indices`
    slicewise: bool = False  # whether the slices were registered independently
    transforms: tuple[AtlasTransform, ...] = ()  # per atlas; only if the arrays cover the entire grid

    def embed_in_grid(self, content_box: Box, shape: tuple[int, ...] | None) -> "WarpedAtlases":
        """Return the result for a grid of which the target was `content_box`. With its `shape`, cover all of it."""
        if shape is None:
            z, y, x = (slice(a.start + b.start, a.start + b.stop) for a, b in zip(content_box, self.box))
            return replace(self, box=(z, y, x))
        widths = [(axis.start, size - axis.stop) for axis, size in zip(content_box, shape)]

        def pad_array(array: np.ndarray, mode: Literal["edge", "constant"]) -> np.ndarray:
            return np.pad(array, [(0, 0)] * (array.ndim - 3) + widths, mode)

        z, y, x = (slice(0, size) for size in shape)
        return replace(
            self,
            box=(z, y, x),
            target=pad_array(self.target, "edge"),
            images=pad_array(self.images, "edge"),
            labels=pad_array(self.labels, "constant"),
            known=None if self.known is None else pad_array(self.known, "edge"),
        )


def prepare_atlases(scans: Sequence[Scan], settings: RegistrationSettings = DEFAULT_SETTINGS) -> AtlasSet:
    """Prepare labelled scans, which must be in canonical orientation, for registration."""
    scans = complete_labels(scans, settings)
    initialization = model.prepare_initialization(scans, settings)
    # Most targets use the initializer of all atlases. Building it is mostly serial, so overlap it with the rest.
    jobs: list[Callable[[], Any]] = [partial(initialization.get_initializer, range(len(scans)))]
    _, *atlases = map_parallel(call, jobs + [partial(prepare_atlas, scan) for scan in scans])
    return AtlasSet(tuple(atlases), initialization)


def locate_target(frames: Sequence[Scan], atlas_set: AtlasSet, candidates: Sequence[int]) -> model.InitialTransforms:
    """Find the initial transform from one subject's `frames` to each atlas whose index is in `candidates`."""
    return model.find_initial_transforms(frames, atlas_set.initialization, candidates)


def register_atlases(
    target: Scan,
    atlas_set: AtlasSet,
    candidates: Sequence[int],
    transforms: np.ndarray,
    settings: RegistrationSettings,
    full_grid: bool = False,
) -> WarpedAtlases:
    """Select the `candidates` most similar to `target`, which is in canonical orientation, and warp them onto it.

    `transforms` is (candidate, 4, 4), from `locate_target`. The result covers a box around the labels, or with
    `full_grid` the target's entire grid, and then includes each atlas's transform. With `settings.hounsfield`,
    the first modality of the target and the atlases must be on one scale.
    """
    atlases = [AlignedAtlas(atlas_set.atlases[index], matrix) for index, matrix in zip(candidates, transforms)]
    crop = crop_target(target, _find_label_box(target, atlases), settings.is_slicewise(target.grid), full_grid)
    order = select_atlases(crop, atlases, settings.atlas_count)
    atlases = [atlases[index] for index in order]
    if settings.match_depth and crop.slicewise:
        for _ in range(_DEPTH_ROUNDS):
            atlases = match_depths(target, _find_label_box(target, atlases), atlases)
        crop = crop_target(target, _find_label_box(target, atlases), crop.slicewise, full_grid)
    return _warp_atlases(*strip_skull(crop, atlases), np.asarray(candidates)[order], settings, full_grid)


def _find_label_box(target: Scan, atlases: Sequence[AlignedAtlas]) -> Box:
    if (box := compute_label_box(target.grid, atlases)) is None:
        raise InputError(f"{target.image.name}: the atlases' labels fall outside the image")
    return box


def _warp_atlases(
    target: TargetCrop,
    atlases: Sequence[AlignedAtlas],
    selected: np.ndarray,
    settings: RegistrationSettings,
    full_grid: bool,
) -> WarpedAtlases:
    """Deform `atlases`, whose indices are `selected`, and resample them on the grid of `target`."""
    near_labels = mask_near_labels(target, atlases)
    normalizers = [IntensityNormalizer(target, modality, near_labels) for modality in range(len(target.voxels))]
    images = np.empty((len(atlases), *target.voxels.shape), np.float32)
    labels = np.empty((len(atlases), *target.grid.shape), atlases[0].atlas.labels.dtype)
    known = np.empty(labels.shape, bool) if any(aligned.atlas.known is not None for aligned in atlases) else None
    transforms = [AtlasTransform(target.grid, a.atlas.grid, a.transform) for a in atlases] if full_grid else []

    def warp_atlas(index: int, deformation: Deformation | None) -> float:
        if deformation and full_grid:
            deformation = deformation.taper_field()
            transforms[index] = replace(transforms[index], deformation=deformation)
        displacement = deformation.resample_displacement(target.grid) if deformation else NO_DISPLACEMENT
        labels[index] = atlases[index].resample_annotations(target.grid, displacement)
        if known is not None:
            known[index] = atlases[index].resample_known(target.grid, displacement)
            labels[index] *= known[index]
        similarity = 0.0
        for modality, image in enumerate(atlases[index].resample_images(target.grid, displacement)):
            if modality == 0 and settings.hounsfield:
                atlases[index].atlas.dequantize_in_place(image)
                images[index, 0] = image
                similarity += normalizers[0].measure_similarity(image)
            else:
                similarity += normalizers[modality].normalize_image(image, images[index, modality])
        advance()
        return similarity / len(normalizers)

    def warp_batch(start: int) -> list[float]:
        stop = min(start + batch_size, len(atlases))
        deformations = optimizer.compute_deformations(start, stop) if optimizer else [None] * (stop - start)
        return map_parallel(lambda pair: warp_atlas(*pair), enumerate(deformations, start))

    max_atlases = max(_MAX_CONCURRENT_VOXELS // labels[0].size, len(atlases) // 4, 1)
    with track_progress("Registering", len(atlases)) as advance:
        optimizer = _create_optimizer(target, atlases, settings, max_atlases)
        batch_size = optimizer.batch_size if optimizer else 1
        batches = map_parallel(warp_batch, range(0, len(atlases), batch_size), max_atlases // batch_size)
    if not target.valid_mask.all():
        np.copyto(images, target.voxels, where=~target.valid_mask)  # so that invalid voxels add no patch distance
    return WarpedAtlases(
        box=target.box,
        target=target.voxels,
        images=images,
        labels=labels,
        selected=selected,
        similarity=np.concatenate(batches),
        known=None if known is None or known.all() else known,
        annotated_indices=tuple(aligned.atlas.annotated_indices for aligned in atlases),
        slicewise=target.slicewise,
        transforms=tuple(transforms),
    )


def _create_optimizer(
    target: TargetCrop, atlases: Sequence[AlignedAtlas], settings: RegistrationSettings, max_batch_size: int
) -> "GroupwiseDeformation | SimpleItkDeformation | None":
    """Return the optimizer of the deformations for `settings.method`; None if the method has no deformation."""
    if settings.method == "sitk":
        from fusion_engine.registration.deformation.simpleitk import SimpleItkDeformation  # a slow import

        return SimpleItkDeformation(target, atlases, settings)
    return None if settings.method == "affine" else GroupwiseDeformation(target, atlases, settings, max_batch_size)
