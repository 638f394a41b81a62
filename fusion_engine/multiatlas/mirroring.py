"""Left-right mirrored atlases, which double the atlases of a symmetric anatomy. See docs/methods/corrector.md."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import LabelMap, Scan
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.multiatlas.sides import map_to_opposite, pair_sides
from fusion_engine.multiatlas.subjects import group_subjects
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)

type MirrorPairs = tuple[tuple[int, int], ...]  # the (left, right) label values that a reflection swaps

_ID_SUFFIX = "_mirrored"
_LEFT = np.array([1.0, 0, 0])  # in LPS
_MAX_ATLAS_COUNT = 60  # more are not mirrored: only the 40 most similar are fused, so it would mostly add memory
_MAX_TESTED_ATLASES, _MAX_SAMPLES = 9, 20_000  # enough for a median, and for the centroids of 100 labels
_MIN_LEFT_COSINE = np.cos(np.radians(30))  # a patient lies straighter than this; otherwise the header is wrong
# Of the labelled voxels, which must be reflected into the opposite label. A single compact structure of one side,
# such as a hippocampus, reaches 0.6, so more is required where no names say that the anatomy has two sides.
_MIN_OVERLAP, _MIN_UNNAMED_OVERLAP = 0.5, 0.65
_SURROUNDINGS_SCALE = 3  # of the region in which the images' symmetry is measured, relative to the labels
_MIN_IMAGE_CORRELATION = 0.3  # with its reflection in that region; prostates have 0.7, hearts and hippocampi under 0.2
_MAX_MIDLINE_OFFSET = 1.0  # of an unpaired label, in its own standard deviations across the plane of symmetry


def find_mirror_pairs(atlases: Sequence[Scan], names: Mapping[int, str]) -> MirrorPairs | None:
    """Return the label values that `names` pairs, or None if it pairs none or the labels are not symmetric."""
    assert atlases[0].labels
    values = atlases[0].labels.values.tolist()
    pairs = tuple(pair_sides({value: name for value, name in names.items() if value in values[1:]}))
    if not pairs or len(atlases) > _MAX_ATLAS_COUNT:
        return None
    if reason := _describe_asymmetry(atlases, pairs, _MIN_OVERLAP):
        log.info("the atlases are not mirrored: %s", reason)
        return None
    return pairs


def infer_mirror_pairs(atlases: Sequence[Scan]) -> MirrorPairs | None:
    """Pair the labels by their positions alone. Return None if they are not symmetric, and () if none is paired."""
    if len(atlases) > _MAX_ATLAS_COUNT or not (selected := _select_atlases(atlases)):
        return None
    label_maps = [atlas.labels for atlas in selected if atlas.labels]
    values = label_maps[0].values
    counts = np.zeros((len(values), len(values)))
    for labels in label_maps:
        points, indices = _sample_points(labels)
        np.add.at(counts, (indices, _read_voxels(labels.indices, labels.grid, _reflect_points(points, _LEFT))), 1)
    opposite = np.append(0, 1 + (counts + counts.T)[1:, 1:].argmax(axis=1))
    if (opposite[opposite] != np.arange(len(values))).any():
        return None
    pairs = tuple((int(values[index]), int(values[other])) for index, other in enumerate(opposite) if index < other)
    if not pairs:  # the labels may be one kidney, which is nearly symmetric too, but is not on the body's midline
        correlation, offset = np.median(list(map(_measure_image_symmetry, selected)), axis=0)
        if correlation < _MIN_IMAGE_CORRELATION or abs(offset) > _MAX_MIDLINE_OFFSET:
            return None
    return None if _describe_asymmetry(atlases, pairs, _MIN_UNNAMED_OVERLAP) else pairs


def add_mirrored_atlases(atlases: Sequence[Scan], pairs: MirrorPairs) -> list[Scan]:
    """Return `atlases`, then their mirror images. Both have the same subject, so they are left out together."""
    subjects = {index: atlases[group[0]].id for group in group_subjects(atlases) for index in group}
    atlases = [replace(atlas, subject=atlas.subject or subjects[index]) for index, atlas in enumerate(atlases)]
    renamed = [replace(atlas, id=atlas.id + _ID_SUFFIX) for atlas in atlases]
    return atlases + map_parallel(lambda atlas: reorient_scan(reflect_scan(atlas, pairs)), renamed)


def is_mirrored(atlas_id: str) -> bool:
    return atlas_id.endswith(_ID_SUFFIX)


def mirror_grid(grid: Grid) -> Grid:
    """Reflect the world coordinates of `grid` from left to right. The voxels keep their indices."""
    return Grid(grid.shape, np.diag([-1.0, 1, 1, 1]) @ grid.affine)


def reflect_scan(scan: Scan, pairs: MirrorPairs = ()) -> Scan:
    """Reflect `scan` from left to right, and swap its paired labels and landmarks. The voxels keep their indices."""
    grid, labels, annotated = mirror_grid(scan.grid), scan.labels, scan.annotated_values
    if labels:
        table = build_opposite_indices(labels.values, pairs).astype(labels.indices.dtype)
        labels = replace(labels, indices=table[labels.indices], grid=grid)
    landmarks, opposite_values = scan.landmarks or {}, map_to_opposite(pairs)
    opposite_names = map_to_opposite(pair_sides({name: name for name in landmarks}))
    return replace(
        scan,
        channels=tuple(replace(image, grid=grid) for image in scan.channels),
        labels=labels,
        landmarks={opposite_names.get(name, name): point * [-1, 1, 1] for name, point in landmarks.items()} or None,
        annotated_values=annotated and tuple(sorted(opposite_values.get(value, value) for value in annotated)),
    )


def build_opposite_indices(values: np.ndarray, pairs: MirrorPairs) -> np.ndarray:
    """Return, for each index into the label `values`, the index of the label on the other side."""
    opposite = map_to_opposite(pairs)
    return np.searchsorted(values, [opposite.get(value, value) for value in values.tolist()])


def _select_atlases(atlases: Sequence[Scan]) -> list[Scan]:
    """Return some of the atlases that have no mask, those with all labels annotated if there are any."""
    unmasked = [atlas for atlas in atlases if atlas.mask is None]
    selected = [atlas for atlas in unmasked if atlas.annotated_values is None] or unmasked
    return selected[:: len(selected) // _MAX_TESTED_ATLASES + 1]


def _describe_asymmetry(atlases: Sequence[Scan], pairs: MirrorPairs, min_overlap: float) -> str | None:
    """Return why the mirror images of `atlases` would not be atlases of the same anatomy, if there is a reason."""
    if not (label_maps := [atlas.labels for atlas in _select_atlases(atlases) if atlas.labels]):
        return "all have a mask, so their symmetry is unknown"
    values = label_maps[0].values
    opposite = build_opposite_indices(values, pairs)
    cosines, overlaps, offsets = zip(*map_parallel(lambda labels: _measure_symmetry(labels, opposite), label_maps))
    if np.median(cosines) < _MIN_LEFT_COSINE:
        return "by their headers, the paired labels are not to the left and right of each other"
    is_lateral = (np.abs(np.median(offsets, axis=0)) > _MAX_MIDLINE_OFFSET) & (opposite == np.arange(len(values)))
    if is_lateral.any():
        return f"label {values[is_lateral.argmax()]} is on one side, and has no counterpart on the other"
    if (overlap := np.median(overlaps)) < min_overlap:
        return f"only {overlap:.0%} of their labels are symmetric"
    return None


def _measure_symmetry(labels: LabelMap, opposite: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Fit the plane of symmetry to the centroids of the paired labels.

    Return the cosine of its normal with the patient's left, the fraction of labelled voxels that it reflects into
    the `opposite` label, and each label's offset from it in standard deviations (0 for an absent label).
    """
    points, indices = _sample_points(labels)
    counts = np.bincount(indices, minlength=len(opposite))

    def average_by_label(weights: np.ndarray) -> np.ndarray:
        return np.bincount(indices, weights, len(opposite)) / np.maximum(counts, 1)

    centroids = np.stack([average_by_label(coordinates) for coordinates in points.T], axis=1)
    differences = centroids - centroids[opposite]
    normal = (np.minimum(counts, counts[opposite]) * np.copysign(1, differences[:, 0])) @ differences
    normal = normal / np.linalg.norm(normal) if normal.any() else _LEFT
    distances = (points - points.mean(axis=0)) @ normal
    means = average_by_label(distances)
    variances = average_by_label((distances - means[indices]) ** 2) + min(labels.grid.spacing) ** 2
    overlap = np.mean(_read_voxels(labels.indices, labels.grid, _reflect_points(points, normal)) == opposite[indices])
    return float(normal[0]), float(overlap), means / np.sqrt(variances)


def _sample_points(labels: LabelMap) -> tuple[np.ndarray, np.ndarray]:
    """Return the world coordinates and label indices of evenly spaced labelled voxels."""
    voxels = np.flatnonzero(labels.indices)
    voxels = voxels[:: len(voxels) // _MAX_SAMPLES + 1]
    return labels.grid.to_world(np.transpose(np.unravel_index(voxels, labels.grid.shape))), labels.indices.take(voxels)


def _measure_image_symmetry(atlas: Scan) -> tuple[float, float]:
    """Return the correlation of the image around the labels with its reflection through their centroid.

    Also return the labels' offset to the left of the centroid of the image's bright voxels, in standard deviations.
    """
    assert atlas.labels
    (points, _), voxels = _sample_points(atlas.labels), atlas.image.voxels
    body_points, _ = _sample_points(replace(atlas.labels, indices=voxels >= min(voxels.mean(), voxels.max())))
    offset = (points[:, 0].mean() - body_points[:, 0].mean()) / (points[:, 0].std() + min(atlas.grid.spacing))
    points += (_SURROUNDINGS_SCALE - 1) * (points - points.mean(axis=0))
    samples = [_read_voxels(voxels, atlas.grid, part) for part in (points, _reflect_points(points, _LEFT))]
    return float(np.corrcoef(samples)[0, 1]) if np.ptp(samples, axis=1).all() else 0.0, float(offset)


def _reflect_points(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Reflect `points` in the plane through their centroid."""
    return points - 2 * np.outer((points - points.mean(axis=0)) @ normal, normal)


def _read_voxels(voxels: np.ndarray, grid: Grid, points: np.ndarray) -> np.ndarray:
    """Return the `voxels` that are nearest to the world coordinates `points`."""
    indices = np.rint(grid.to_index(points)).astype(np.intp)
    return voxels.take(np.ravel_multi_index(tuple(indices.T), grid.shape, mode="clip"))
