"""Load the files of a manifest row, validated against its image."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.core.volume import Volume, broadcast_frames, select_frame, split_frames
from fusion_engine.imaging.conversion import get_label_values, to_channels, to_image, to_labels, to_mask
from fusion_engine.imaging.masks import apply_scribble_mask
from fusion_engine.imaging.regridding import align_labels, embed_in_grid, resample_modality
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.landmarks import check_landmarks, read_landmarks
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_label_volume, read_volume
from fusion_engine.io.validation import prefix_input_errors
from fusion_engine.runtime.errors import InputError


def load_scan(row: Row, labelled: bool = False) -> Scan:
    """Load one single-channel frame per modality. The labels are read only if `labelled`."""
    with prefix_input_errors(row.location):
        volumes = _read_modalities(row)
        images = [to_image(select_frame(volume, row.frame)) for volume in volumes]
        frame = (row.frame or 1) - 1, len(split_frames(volumes[0]))
        return _build_scan(row, images, *_read_annotations(row, volumes[0], labelled), frame)


def load_channels(row: Row, labelled: bool = False, axes: str | None = None, unlabelled: float | None = None) -> Scan:
    """Load a scan whose files may have several channels each, and whose labels may be scribbles.

    Voxels with the label `unlabelled` get label 0 and are removed from the scan's mask.
    """
    with prefix_input_errors(row.location):
        volumes = _read_modalities(row, axes)
        volumes = [select_frame(volume, row.frame) for volume in volumes]
        return _build_channel_scan(row, volumes, *_read_annotations(row, volumes[0], labelled, axes), unlabelled)


def load_channel_frames(row: Row, axes: str | None = None, unlabelled: float | None = None) -> list[Scan]:
    """Load a labelled row as `load_channels` does, with one scan per frame of a 4D image. TYX stays one scan."""
    with prefix_input_errors(row.location):
        volumes = [select_frame(volume, row.frame) for volume in _read_modalities(row, axes)]
        labels, mask = _read_annotations(row, volumes[0], True, axes)
        if len(volumes[0].values) == 1:
            return [_build_channel_scan(row, volumes, labels, mask, unlabelled)]
        frames = _split_row_frames(volumes, labels, mask)
        return [
            _build_channel_scan(row, *frame, unlabelled, (index, len(frames))) for index, frame in enumerate(frames)
        ]


def load_frames(row: Row, labelled: bool = False) -> list[Scan]:
    """Load one scan per frame of a cine, in file order. A 3D image gives a list of one scan."""
    if row.frame:
        return [load_scan(row, labelled)]
    with prefix_input_errors(row.location):
        modalities = _read_modalities(row)
        frames = _split_row_frames(modalities, *_read_annotations(row, modalities[0], labelled))
        return [
            _build_scan(row, [to_image(volume) for volume in volumes], labels, mask, (index, len(frames)))
            for index, (volumes, labels, mask) in enumerate(frames)
        ]


def extract_scribbles(labels: Volume, unlabelled: float) -> tuple[Volume, np.ndarray]:
    """Return `labels` with 0 in place of `unlabelled` (which may be NaN), and the mask of annotated voxels."""
    values = get_label_values(labels)
    is_unlabelled = np.isnan(values) if np.isnan(unlabelled) else values == unlabelled
    cleared_values = np.where(is_unlabelled, values.dtype.type(0), values)
    return replace(labels, values=cleared_values[None, None], is_rgb=False), ~is_unlabelled


def _read_modalities(row: Row, axes: str | None = None) -> list[Volume]:
    other_volumes = [read_volume(path) for path in row.modalities.values()]
    return [read_volume(row.image, row.series, axes), *other_volumes]


def _read_annotations(
    row: Row, image: Volume, labelled: bool, axes: str | None = None
) -> tuple[Volume | None, Volume | None]:
    """Read the labels (if `labelled`) and the mask of the row's frame."""

    def read_annotation(path: Path | None, is_mask: bool = False) -> Volume | None:
        if path is None:
            return None
        volume = read_label_volume(path, image, row.annotated_labels, is_mask)
        if axes and volume.values.shape[1] > 1 and not volume.is_rgb:  # axes misnamed like the image's
            volume = read_volume(path, axes=axes.upper().replace("C", ""))
        return select_frame(volume, row.frame)

    return read_annotation(row.get_labels_path() if labelled else None), read_annotation(row.mask, True)


def _apply_label_table(row: Row, labels: LabelMap) -> LabelMap:
    """Give `labels` the names and colours of the row's `label_table`, unless they have names of their own."""
    return labels if row.label_table is None or labels.names else labels.with_legend(read_legend(row.label_table))


def _split_row_frames(
    volumes: list[Volume], labels: Volume | None, mask: Volume | None
) -> list[tuple[list[Volume], Volume | None, Volume | None]]:
    """Return the modalities, labels and mask of each frame of `volumes[0]`. A 3D modality or mask is repeated."""
    cine, frame_count = volumes[0], len(split_frames(volumes[0]))
    if labels and len(split_frames(labels)) != frame_count:
        raise InputError(
            f"{cine.name} is {cine.shape_text}, but its labels {labels.name} are {labels.shape_text}; "
            "give the labelled frame in a `frame` column, counting from 1"
        )
    modalities = [broadcast_frames(volume, cine.name, frame_count) for volume in volumes]
    label_frames, mask_frames = (
        broadcast_frames(volume, cine.name, frame_count) if volume else [None] * frame_count
        for volume in (labels, mask)
    )
    return [
        ([frames[index] for frames in modalities], label_frames[index], mask_frames[index])
        for index in range(frame_count)
    ]


def _build_channel_scan(
    row: Row,
    volumes: list[Volume],
    labels: Volume | None,
    mask: Volume | None,
    unlabelled: float | None,
    frame: tuple[int, int] = (0, 1),
) -> Scan:
    images = [image for volume in volumes for image in to_channels(volume)]
    if labels is None or unlabelled is None:
        return _build_scan(row, images, labels, mask, frame)
    labels, annotated = extract_scribbles(labels, unlabelled)
    return apply_scribble_mask(_build_scan(row, images, labels, mask, frame), annotated, labels)


def _build_scan(
    row: Row, images: list[Image], labels: Volume | None, mask: Volume | None, frame: tuple[int, int] = (0, 1)
) -> Scan:
    """Combine the parts of a scan on the grid of the first image. `frame` is (frame index, frame count)."""
    image = images[0]
    landmarks = None
    if row.landmarks:
        landmarks = read_landmarks(row.landmarks)
        check_landmarks(row.landmarks, landmarks, image)
    return Scan(
        id=row.id,
        channels=(image, *(resample_modality(other, image) for other in images[1:])),
        labels=_apply_label_table(row, align_labels(to_labels(labels), image)) if labels else None,
        landmarks=landmarks,
        mask=embed_in_grid(to_mask(mask), mask, image) if mask else None,
        subject=row.subject,
        phase=row.phase,
        frame=frame if frame[1] > 1 else None,
        modalities=tuple(row.modalities),
        annotated_values=row.annotated_values if labels else None,
        annotated_names=row.annotated_names if labels else (),
    )
