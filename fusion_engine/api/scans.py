"""Convert the images of Python callers to targets and atlases, as `io.scans` does for manifest rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.api.arguments import list_input_files, list_modalities, load_mask, resample_to_first
from fusion_engine.api.geometry import ArrayGeometry
from fusion_engine.core.images import Image, Scan
from fusion_engine.core.volume import Volume, broadcast_frames, split_frames
from fusion_engine.imaging.conversion import to_image
from fusion_engine.io.adapters import convert_to_labels
from fusion_engine.io.landmarks import check_landmarks, read_landmarks
from fusion_engine.io.manifest import parse_annotated_labels
from fusion_engine.io.reading import read_volume
from fusion_engine.runtime.errors import InputError, UsageError


class Target(NamedTuple):
    """An image to segment, with what its result must know of its source."""

    frames: list[Scan]
    source: Any  # the first modality, as the caller gave it
    input_files: list[Path]
    series: str | None
    lacks_spacing: bool

    @classmethod
    def load(cls, target: Any, geometry: ArrayGeometry, mask: Any, series: object, **cells: Any) -> "Target":
        series = None if series is None else str(series)
        frames = load_frames(target, "the target", geometry, mask=mask, series=series, **cells)
        source = sort_modalities(target)[0][0]
        lacks_spacing = isinstance(source, np.ndarray) and geometry.spacing is None
        return cls(frames, source, list_input_files([target, mask]), series, lacks_spacing)


def sort_modalities(source: Any) -> tuple[Sequence[Any], tuple[str, ...]]:
    """Return the modalities in a manifest's order, `image` and then the others by name, and the others' names."""
    if not isinstance(source, Mapping):
        return list_modalities(source), ()
    images = {str(key).lower().removeprefix("image_"): image for key, image in source.items()}
    if "image" not in images:
        raise UsageError('a dict of modalities needs the key "image"')
    names = tuple(sorted(set(images) - {"image"}))
    return [images[name] for name in ("image", *names)], names


def load_frames(
    source: Any,
    name: str,
    geometry: ArrayGeometry,
    *,
    mask: Any = None,
    landmarks: Any = None,
    subject: object = None,
    phase: str | None = None,
    series: str | None = None,
) -> list[Scan]:
    """Convert an image, a cine or their modalities to one scan per frame, whose id is `name` without its article."""
    sources, modalities = sort_modalities(source)
    cine = _load_first_modality(sources[0], name, geometry, series)
    volumes = [cine, *(geometry.load_volume(other, name) for other in sources[1:])]
    count = len(split_frames(cine))
    frames = zip(*(broadcast_frames(volume, cine.name, count) for volume in volumes))
    channels = [resample_to_first(list(map(to_image, frame))) for frame in frames]
    reference = channels[0][0]
    scan = Scan(
        name.removeprefix("the "),
        (),
        landmarks=_load_landmarks(landmarks, reference),
        mask=load_mask(mask, reference),
        subject=None if subject is None else str(subject).strip(),
        phase=phase.strip().upper() if phase else None,
        modalities=modalities,
    )
    return [
        replace(scan, channels=images, frame=(index, count) if count > 1 else None)
        for index, images in enumerate(channels)
    ]


def load_scan(source: Any, name: str, geometry: ArrayGeometry, **cells: Any) -> Scan:
    """Convert an image as `load_frames` does, but reject a cine."""
    frames = load_frames(source, name, geometry, **cells)
    if len(frames) > 1:
        raise InputError(f"{frames[0].image.name}: has {len(frames)} frames, but one is needed here; select a frame")
    return frames[0]


def attach_labels(scan: Scan, labels: Any, name: str, annotated_labels: Any = None) -> Scan:
    """Return `scan` as an atlas with the label map `labels`, which errors call `name`."""
    values, names = parse_annotated_labels(annotated_labels)
    label_map = convert_to_labels(labels, scan.image, name)
    return replace(scan, labels=label_map, annotated_values=values, annotated_names=names)


def _load_first_modality(source: Any, name: str, geometry: ArrayGeometry, series: str | None) -> Volume:
    if series is None:
        return geometry.load_volume(source, name)
    if not isinstance(source, str | PathLike):
        raise UsageError(f"series={series!r} selects from a DICOM directory, but {name} is not a path")
    return read_volume(source, series)


def _load_landmarks(source: Any, image: Image) -> dict[str, np.ndarray] | None:
    """Convert a path or a mapping to points by lower-case name, and validate them against `image`."""
    if source is None:
        return None
    source = source if isinstance(source, Mapping) else read_landmarks(Path(source))
    points = {str(name).strip().lower(): np.array(point, float) for name, point in source.items()}
    if len(points) != len(source) or any(point.shape != (3,) for point in points.values()):
        raise InputError("landmarks: each needs a unique name and three coordinates")
    check_landmarks(Path("landmarks"), points, image)
    return points
