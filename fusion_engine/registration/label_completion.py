"""Estimate the whole anatomy in partly labelled atlases, so that all atlases are centred, scaled and cropped alike.

The estimate guides initialisation and cropping only: fusion receives just the labels that an atlas knows.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusion_engine.core.geometry import Grid, compute_index_matrix
from fusion_engine.core.images import LabelMap, Scan
from fusion_engine.imaging.resampling import resample_labels
from fusion_engine.registration.affines import make_affine
from fusion_engine.registration.atlases import AlignedAtlas, prepare_atlas
from fusion_engine.registration.initialization import model
from fusion_engine.registration.partial_labels import (
    extend_labels,
    find_known_mask,
    list_annotated_indices,
    mask_near_known,
)
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.runtime.pool import map_parallel

_MAX_INTERPOLATION_DISTANCE = 0.12  # label sizes, on average: beyond it, `extend_labels` extrapolates from a slab
_MIN_SLAB_OFFSET = 0.4  # standard deviations from the labels' centroid: a slab further out is at one end
_MIN_COMPLETE_ATLASES = 3  # fewer make a worse template than many partial ones
_MAX_REFERENCE_ATLASES = 12  # bounds the cost of locating their template in every other atlas
_CONSENSUS_SIDE = 56  # voxels: the estimate needs less detail than the atlases have


class _Coverage(NamedTuple):
    """Which part of the anatomy an atlas labels."""

    annotated_indices: tuple[int, ...] | None
    slab_position: Hashable  # None if the known voxels span the anatomy


_COMPLETE = _Coverage(None, None)


def complete_labels(scans: Sequence[Scan], settings: RegistrationSettings) -> list[Scan]:
    """Return the atlases with estimates of their unknown labels, and with `mask` true where the labels are known."""
    model.check_labeled(scans)
    completed, coverages = map(list, zip(*map_parallel(_interpolate_labels, scans)))
    for phase in dict.fromkeys(scan.phase for scan in scans):
        indices = [index for index, scan in enumerate(scans) if scan.phase == phase]
        if len({coverages[index] for index in indices}) > 1:
            transferred = _transfer_labels([completed[i] for i in indices], [coverages[i] for i in indices], settings)
            for index, scan in zip(indices, transferred):
                completed[index] = scan
    return completed


def _interpolate_labels(scan: Scan) -> tuple[Scan, _Coverage]:
    assert scan.labels is not None
    known, annotated_indices = find_known_mask(scan), list_annotated_indices(scan)
    if known is None:
        return replace(scan, mask=None), _Coverage(annotated_indices, None)
    labels, distance = extend_labels(scan.labels, known)
    position = None
    if distance > _MAX_INTERPOLATION_DISTANCE:
        points = np.argwhere(labels.indices)
        offsets = points[known[*points.T]].mean(axis=0) - points.mean(axis=0)
        position = tuple(np.sign(offsets) * (np.abs(offsets) > _MIN_SLAB_OFFSET * points.std(axis=0)))
    return replace(scan, labels=labels, mask=known), _Coverage(annotated_indices, position)


def _transfer_labels(
    scans: Sequence[Scan], coverages: Sequence[_Coverage], settings: RegistrationSettings
) -> list[Scan]:
    """Align `scans` by their images, and complete each from the consensus of what they all know."""
    transforms = _align_to_reference(scans, _select_reference(scans, coverages), settings)
    atlases = list(map(AlignedAtlas, map_parallel(prepare_atlas, scans), transforms))
    grid = _make_consensus_grid(atlases)
    consensus, is_covered = _vote_known_labels(atlases, grid)

    def complete_scan(index: int) -> Scan:
        scan, (annotated_indices, slab_position) = scans[index], coverages[index]
        assert scan.labels is not None
        if coverages[index] == _COMPLETE:
            return scan
        matrix, own = compute_index_matrix(scan.grid, grid, np.linalg.inv(transforms[index])), scan.labels.indices
        estimate = resample_labels(consensus, matrix, own.shape)
        if scan.mask is not None and slab_position is not None:
            is_replaced = (resample_labels(is_covered, matrix, own.shape) > 0) & ~mask_near_known(scan.mask)
            own = np.where(is_replaced, estimate, own)
        if annotated_indices is not None:
            own = np.where((own == 0) & ~np.isin(estimate, annotated_indices), estimate, own)
        return replace(scan, labels=replace(scan.labels, indices=own))

    return map_parallel(complete_scan, range(len(scans)))


def _select_reference(scans: Sequence[Scan], coverages: Sequence[_Coverage]) -> list[int]:
    """Return the indices of atlases of one coverage: the complete ones, or else those with most labelled volume."""
    groups = {key: [index for index, coverage in enumerate(coverages) if coverage == key] for key in coverages}
    if len(groups.get(_COMPLETE, ())) >= _MIN_COMPLETE_ATLASES:
        return groups[_COMPLETE][:_MAX_REFERENCE_ATLASES]
    volumes = [_measure_known_volume(scan.labels, scan.mask) for scan in scans if scan.labels]
    return max(groups.values(), key=lambda group: sum(volumes[index] for index in group))[:_MAX_REFERENCE_ATLASES]


def _measure_known_volume(labels: LabelMap, known: np.ndarray | None) -> float:
    return np.count_nonzero(labels.indices if known is None else labels.indices[known]) * labels.grid.voxel_volume


def _align_to_reference(
    scans: Sequence[Scan], reference: Sequence[int], settings: RegistrationSettings
) -> list[np.ndarray]:
    """Return the transform from the LPS of the first `reference` atlas to that of each of `scans`."""
    initialization = model.prepare_initialization([scans[i] for i in reference], settings)
    candidates = range(len(reference))
    poses = initialization.get_initializer(candidates).poses

    def align_scan(scan: Scan) -> np.ndarray:
        transforms = model.find_initial_transforms([replace(scan, mask=None)], initialization, candidates).transforms
        return np.linalg.solve(transforms, poses).mean(axis=0) @ np.linalg.inv(poses[0])

    return map_parallel(align_scan, scans)


def _make_consensus_grid(atlases: Sequence[AlignedAtlas]) -> Grid:
    """Return a grid along the LPS axes that holds the labels of all `atlases`, and a border."""
    points = np.hstack([np.linalg.solve(aligned.transform, aligned.atlas.boundary_points)[:3] for aligned in atlases])
    low, extent = points.min(axis=1), np.ptp(points, axis=1)
    steps = np.maximum(extent, min(atlases[0].atlas.grid.spacing)) / _CONSENSUS_SIDE
    side = _CONSENSUS_SIDE + 5
    return Grid((side, side, side), make_affine(np.diag(steps), low - 2 * steps))


def _vote_known_labels(atlases: Sequence[AlignedAtlas], grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels that most of the atlases that know them agree on, and a uint8 mask of where any atlas knows."""
    label_count = max(int(aligned.atlas.labels.max()) for aligned in atlases) + 1
    votes, voters = np.zeros((2, label_count, int(np.prod(grid.shape))), np.uint16)
    for aligned in atlases:
        known = aligned.resample_known(grid).ravel()
        votes[aligned.resample_annotations(grid).ravel(), np.arange(len(known))] += known
        voters[aligned.atlas.mask_annotated(label_count)] += known
    fractions = votes.astype(np.float32) / np.maximum(voters, 1)
    fractions[0] = 0
    labels = fractions.argmax(axis=0) * (fractions.sum(axis=0) >= 0.5)
    dtype = atlases[0].atlas.labels.dtype
    return labels.astype(dtype).reshape(grid.shape), (voters[0] > 0).astype(np.uint8).reshape(grid.shape)
