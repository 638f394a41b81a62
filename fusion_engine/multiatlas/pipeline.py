"""The steps from prepared atlases to one frame's label probabilities: initial alignment, registration, fusion."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fusion_engine.analysis.cardiac_phase import (
    PHASE_POSITIONS,
    compute_cycle_positions,
    detect_ed_es_indices,
    find_nearest_phase,
)
from fusion_engine.core.images import Scan
from fusion_engine.core.orientation import find_canonical_reordering, reorient_scan
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.fusion.methods import fuse_labels
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.imaging.cropping import crop_to_content, find_content_box
from fusion_engine.imaging.intensity_window import apply_ct_window, has_hounsfield_units, invert_ct_window
from fusion_engine.imaging.masks import compute_output_mask
from fusion_engine.io.atlases import check_modalities
from fusion_engine.multiatlas.annotation import build_annotated_table
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.registration.atlases import Atlas
from fusion_engine.registration.contrast import SAME_CONTRAST, Contrast, locate_in_any_contrast, negate_scan
from fusion_engine.registration.initialization.model import is_mostly_slicewise
from fusion_engine.registration.pipeline import WarpedAtlases, prepare_atlases, register_atlases
from fusion_engine.registration.settings import DEFAULT_SETTINGS, RegistrationSettings
from fusion_engine.runtime.errors import InputError

if TYPE_CHECKING:
    import SimpleITK as sitk

_MAX_SPACING_RATIO = 30  # of target to atlas voxel size; searching a far larger field of view would exhaust memory
_MIN_ACQUISITION_CORRELATION = 0.85  # two phases of one cine exceed it; a second visit or a rotated copy does not
_CORRELATION_STRIDE = 7  # correlating a subsample of the voxels is faster


class AtlasInfo(NamedTuple):
    """The metadata by which an atlas is selected."""

    id: str
    subject: str | None
    phase: str | None
    cycle_position: float | None  # 0 at ED, 1 at ES, 2 at the next ED


@dataclass(frozen=True, eq=False)
class InitialAlignment:
    """The initial affine alignment of one subject to every atlas that it may use."""

    transforms: dict[int, np.ndarray]  # by atlas index: 4×4, from the subject's world coordinates to the atlas's
    score: float  # the subject's similarity to the atlases, relative to their similarity to each other
    contrast: Contrast = SAME_CONTRAST


@dataclass(frozen=True, eq=False)
class RegisteredFrame:
    """A frame with the atlases warped onto it. It can be fused any number of times."""

    target: Scan  # in its original orientation
    warped: WarpedAtlases
    problem: FusionProblem
    label_values: np.ndarray

    @classmethod
    def from_warped(cls, target: Scan, warped: WarpedAtlases, label_values: np.ndarray) -> Self:
        order, label_count = find_canonical_reordering(target.grid), len(label_values)
        if (mask := compute_output_mask(target)) is not None:
            mask = order.reorder_view(mask)[warped.box].copy()
        annotated = build_annotated_table(warped.annotated_indices, np.arange(label_count))
        problem = FusionProblem(
            warped.target, warped.images, warped.labels, label_count, order.grid.spacing, mask, warped.known, annotated
        )
        return cls(target, warped, replace(problem, slicewise=warped.slicewise), label_values)

    @property
    def similarity(self) -> float:
        """The warped atlases' mean NMI with the target, minus 1, so that unrelated images score 0."""
        return float(self.warped.similarity.mean() - 1)

    def build_sitk_transform(self, rank: int) -> "sitk.CompositeTransform":
        """Build the SimpleITK transform of the warped atlas at `rank`, which was registered with `full_grid`."""
        return self.warped.transforms[rank].to_sitk(3 if "Z" in self.target.image.header.axes else 2)

    def fuse_labels(self, settings: FusionSettings) -> Segmentation:
        return self.to_segmentation(fuse_labels(self.problem, settings))

    def to_segmentation(self, probabilities: Probabilities) -> Segmentation:
        return Segmentation(probabilities, self.warped.box, self.target.grid, self.label_values)


class Segmenter:
    """Atlases, prepared once for registration to any number of targets. Scans may have any orientation.

    Of `settings`, `slicewise` selects the model of the initial alignment, and `hounsfield` the CT window.
    """

    def __init__(self, atlases: Sequence[Scan], settings: RegistrationSettings = DEFAULT_SETTINGS) -> None:
        self._is_ct = bool(settings.hounsfield) and all(has_hounsfield_units(atlas.image) for atlas in atlases)
        atlases = [crop_to_content([self.window_scan(atlas)])[0] for atlas in atlases]
        assert atlases[0].labels is not None
        self._settings = settings
        self.label_values = atlases[0].labels.values
        self.atlas_infos = _collect_atlas_info(atlases)
        self.modality_count, self._modality_names = len(atlases[0].channels), atlases[0].modalities
        self._voxel_size = float(np.median([min(atlas.grid.spacing) for atlas in atlases]))
        self.is_slicewise = is_mostly_slicewise(atlases, settings)
        self._is_2d_values = {1 in atlas.grid.shape for atlas in atlases}
        self._atlas_set = prepare_atlases([reorient_scan(atlas) for atlas in atlases], settings)

    @property
    def atlases(self) -> tuple[Atlas, ...]:
        return self._atlas_set.atlases

    def window_scan(self, scan: Scan) -> Scan:
        """Return `scan` as registration and fusion see it: in the CT window if it and the atlases are in HU."""
        return apply_ct_window(scan) if self._has_window(scan) else scan

    def lacks_hounsfield_units(self, scan: Scan) -> bool:
        """Return whether the atlases are in the CT window, and `scan` is not."""
        return self._is_ct and not self._has_window(scan)

    def _has_window(self, scan: Scan) -> bool:
        return self._is_ct and has_hounsfield_units(scan.image)

    def convert_frame(self, frame: Scan, alignment: InitialAlignment) -> Scan:
        """Return `frame` with the intensities that are compared with the atlases'."""
        windowed = self.window_scan(frame)
        return negate_scan(windowed) if alignment.contrast.is_inverted else windowed

    def align_target(self, frames: Sequence[Scan], excluded_indices: Collection[int] = ()) -> InitialAlignment:
        """Align one subject's `frames` to all atlases but `excluded_indices` and those of that subject."""
        frames = crop_to_content([self.window_scan(frame) for frame in frames])
        first = frames[0]
        check_modalities(first, self.modality_count, self._modality_names)
        if not 1 / _MAX_SPACING_RATIO < min(first.grid.spacing) / self._voxel_size < _MAX_SPACING_RATIO:
            raise InputError(
                f"{first.image.name} has {first.grid}, but the atlases' voxels are about "
                f"{self._voxel_size:g} mm wide; one of the two has a wrong voxel size or unit"
            )
        if (1 in first.grid.shape) not in self._is_2d_values:
            kind = "2D images" if True in self._is_2d_values else "3D volumes"
            raise InputError(f"{first.image.name} has {first.grid}, but the atlases are {kind}")
        eligible = [
            index
            for index, atlas in enumerate(self.atlas_infos)
            if index not in excluded_indices and (atlas.subject is None or atlas.subject != first.subject)
        ]
        if not eligible:
            raise InputError(f"{first.image.name}: all atlases are of its own subject")
        frames = [reorient_scan(frame) for frame in frames]
        initialization, contrast = locate_in_any_contrast(frames, self._atlas_set, eligible, self._settings)
        return InitialAlignment(dict(zip(eligible, initialization.transforms)), initialization.score, contrast)

    def select_by_phase(self, phase: str | None, alignment: InitialAlignment) -> list[int]:
        """Return the indices of the aligned atlases of `phase`, or of all aligned atlases if none has it."""
        eligible = list(alignment.transforms)
        matching = [index for index in eligible if phase and self.atlas_infos[index].phase == phase]
        return self._add_missing_labels(matching or eligible, alignment)

    def select_by_cycle_position(self, position: float, alignment: InitialAlignment) -> list[int]:
        """Return the indices of each subject's atlas nearest to `position`, and of all atlases without a position."""
        by_subject: dict[str, dict[int, float]] = {}
        untimed = []
        for index in alignment.transforms:
            if (atlas := self.atlas_infos[index]).cycle_position is None:
                untimed.append(index)
            else:
                by_subject.setdefault(atlas.subject or atlas.id, {})[index] = atlas.cycle_position
        nearest = [list(timed)[find_nearest_phase(position, list(timed.values()))] for timed in by_subject.values()]
        return self._add_missing_labels(sorted(nearest + untimed), alignment)

    def _add_missing_labels(self, indices: list[int], alignment: InitialAlignment) -> list[int]:
        """Add to `indices` the aligned atlases that annotate a label which none of them does."""
        label_count, atlases = len(self.label_values), self._atlas_set.atlases
        if any(atlases[index].annotated_indices is None for index in indices):
            return indices
        is_missing = ~np.any([atlases[index].mask_annotated(label_count) for index in indices], axis=0)
        return indices + [i for i in alignment.transforms if atlases[i].mask_annotated(label_count)[is_missing].any()]

    def register_atlases(
        self,
        target: Scan,
        alignment: InitialAlignment,
        settings: RegistrationSettings,
        candidates: Sequence[int] | None = None,
        full_grid: bool = False,
    ) -> RegisteredFrame:
        """Warp the best of `candidates` (default: the atlases of the target's phase) onto `target`.

        The result covers a bounding box around the labels, or the entire target if `full_grid` is set. The latter
        is for export, so it has the intensities of `target`, not those of `convert_frame`.
        """
        candidates = candidates or self.select_by_phase(target.phase, alignment)
        transforms = np.array([alignment.transforms[index] for index in candidates])
        converted, contrast = self.convert_frame(target, alignment), alignment.contrast
        is_windowed, [content] = self._has_window(target), crop_to_content([converted])
        settings, atlas_set = (
            replace(settings, hounsfield=is_windowed and contrast is SAME_CONTRAST),
            contrast.atlas_set,
        )
        warped = register_atlases(
            reorient_scan(content), atlas_set or self._atlas_set, candidates, transforms, settings, full_grid
        )
        for voxels in (warped.target[0], *warped.images[:, 0]) if full_grid else ():
            if contrast.is_inverted:
                np.negative(voxels, out=voxels)
            if is_windowed:
                invert_ct_window(voxels)
        if content is not converted:
            canonical = reorient_scan(target)
            content_box = find_content_box([canonical])
            assert content_box is not None
            warped = warped.embed_in_grid(content_box, canonical.grid.shape if full_grid else None)
        return RegisteredFrame.from_warped(target, warped, self.label_values)


def is_same_acquisition(first: Scan, second: Scan) -> bool:
    """Return whether two scans can share one initial alignment. A scan with landmarks needs its own."""
    if first.landmarks or second.landmarks or not first.grid.matches(second.grid):
        return False
    if len(first.channels) != len(second.channels):
        return False
    masks = [~scan.image.fill for scan in (first, second) if scan.image.fill is not None]
    valid = np.logical_and.reduce(masks) if masks else ...
    samples = [scan.image.voxels[valid].reshape(-1)[::_CORRELATION_STRIDE] for scan in (first, second)]
    return bool(np.corrcoef(samples)[0, 1] > _MIN_ACQUISITION_CORRELATION)


def _collect_atlas_info(atlases: Sequence[Scan]) -> list[AtlasInfo]:
    """Collect each atlas's metadata. Frames of a labelled cine get phase and position from their label volumes."""
    infos = [AtlasInfo(scan.id, scan.subject, scan.phase, PHASE_POSITIONS.get(scan.phase or "")) for scan in atlases]
    cines: dict[tuple[str | None, int], list[tuple[int, int, np.ndarray]]] = {}
    for index, atlas in enumerate(atlases):
        if atlas.frame and atlas.labels:
            labels = find_canonical_reordering(atlas.grid).reorder_view(atlas.labels.indices)
            cines.setdefault((atlas.subject, atlas.frame[1]), []).append((index, atlas.frame[0], labels))
    for (_, frame_count), cine in cines.items():
        indices, frames, label_maps = zip(*cine)
        ed_frame, es_frame = (frames[index] for index in detect_ed_es_indices(label_maps))
        if ed_frame != es_frame:
            positions, phases = (
                compute_cycle_positions(frame_count, ed_frame, es_frame),
                {ed_frame: "ED", es_frame: "ES"},
            )
            for index, frame in zip(indices, frames):
                infos[index] = infos[index]._replace(phase=phases.get(frame), cycle_position=positions[frame])
    return infos
