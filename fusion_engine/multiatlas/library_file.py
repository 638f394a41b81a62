"""Save and load a library file.

It stores the atlases as they were read, and nothing that registration derives from them, so that a release with
another registration can still use it. The string keys here and in corrector/serialization.py are the file format.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan, get_index_dtype
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.limits import MAX_ATLASES, MAX_LABELS
from fusion_engine.io.archive import ArchiveContent, load_archive, require_valid, save_archive, validate_array
from fusion_engine.io.migration import Migrations
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.library_migrations import reinterpret_atlases, upgrade_version_2, upgrade_version_3
from fusion_engine.multiatlas.quality import Calibration
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.runtime.errors import InputError, UsageError

type Arrays = dict[str, np.ndarray]

KIND, VERSION = "atlas library", 4
MIGRATIONS: Migrations[ArchiveContent] = {2: upgrade_version_2, 3: upgrade_version_3}
_MAX_CONDITION_NUMBER = 1e6  # an affine above it is treated as singular


def write_library(path: Path, library: StoredLibrary) -> None:
    from fusion_engine.multiatlas.corrector.serialization import pack_corrector

    library = library.choose_settings()
    arrays, fit = {"values": library.label_values}, library.calibration
    metadata = {
        "atlases": [_pack_atlas(atlas, f"atlas{index}/", arrays) for index, atlas in enumerate(library.atlases)],
        "modalities": len(library.atlases[0].channels),
        "legend": library.legend.to_dict(),
        "options": library.options,
        "mirror_pairs": library.mirror_pairs,
        "added_ids": sorted(library.added_ids),
        "calibration": fit and fit.to_dict(),
        "corrector": library.corrector and pack_corrector(library.corrector, arrays),
        "report": library.report,
    }
    save_archive(path, KIND, VERSION, metadata, arrays)


def read_library(path: Path, include_learned: bool = True) -> StoredLibrary:
    """Read and validate a library. `include_learned=False` skips the corrector and calibration, which is faster."""
    try:
        with wrap_read_errors(path):
            return _unpack_library(path, *load_archive(path, KIND, VERSION, MIGRATIONS), include_learned)
    except UsageError as error:  # an invalid stored setting is an error in the file, not in the call
        raise InputError(f"{path}: cannot be read: it is corrupt ({error})") from None


def load_library(path: Path, include_learned: bool = True) -> Library:
    """Read a library, and prepare its atlases for registration."""
    stored = read_library(path, include_learned)
    with wrap_read_errors(path):
        return stored.build_library()


def _unpack_library(path: Path, metadata: dict[str, Any], arrays: Arrays, include_learned: bool) -> StoredLibrary:
    values = validate_array(arrays["values"], "label values", (None,), np.int64)
    require_valid(0 < len(metadata["atlases"]) <= MAX_ATLASES, "number of atlases")
    require_valid(1 < len(values) <= MAX_LABELS and values[0] == 0 and (np.diff(values) > 0).all(), "label values")
    legend = LabelLegend.from_dict(metadata["legend"])
    atlases = [
        _unpack_atlas(stored, f"atlas{index}/", arrays, metadata["modalities"], legend.select(values).names)
        for index, stored in enumerate(metadata["atlases"])
    ]
    if metadata.get("has_raw_atlases"):
        atlases = reinterpret_atlases(path, atlases)
    SegmentSettings().apply_options(**metadata["options"])
    if (pairs := metadata["mirror_pairs"]) is not None:
        pairs = tuple((int(left), int(right)) for left, right in pairs)
        require_valid(np.isin(pairs, values[1:]).all() and np.unique(pairs).size == 2 * len(pairs), "mirrored labels")
    library = StoredLibrary(tuple(atlases), metadata["options"], legend, pairs, report=dict(metadata["report"]))
    if not include_learned:
        return library
    from fusion_engine.multiatlas.corrector.serialization import unpack_corrector

    if fit := metadata["calibration"] and Calibration.from_dict(metadata["calibration"]):
        lengths = {len(fit.agreement_weights), len(fit.fusion_weights), len(fit.typical_dice)}
        require_valid(lengths <= {1, len(values) - 1}, "calibration")
    return replace(
        library,
        corrector=metadata["corrector"] and unpack_corrector(metadata, arrays),
        calibration=fit,
        added_ids=frozenset(metadata["added_ids"]),
    )


def read_report(path: Path) -> dict[str, Any]:
    """Return a library's cross-validation report."""
    with wrap_read_errors(path):
        return dict(load_archive(path, KIND, VERSION, MIGRATIONS)[0]["report"])


def _compress_voxels(voxels: np.ndarray) -> np.ndarray:
    """Cast to int16, which halves the size, if that is lossless. Scanners store integers."""
    with np.errstate(invalid="ignore"):
        integers = voxels.astype(np.int16)
    return integers if np.array_equal(integers, voxels) else voxels


def _pack_atlas(atlas: Scan, prefix: str, arrays: Arrays) -> dict[str, Any]:
    """Add the atlas's arrays to `arrays` under `prefix`, and return its metadata."""
    assert atlas.labels
    atlas_arrays = {"affine": atlas.grid.affine, "labels": atlas.labels.indices, "mask": atlas.mask}
    for index, image in enumerate(atlas.channels):
        atlas_arrays |= {f"image{index}": _compress_voxels(image.voxels), f"valid{index}": image.valid}
        atlas_arrays[f"fill{index}"] = image.fill
    arrays |= {prefix + name: array for name, array in atlas_arrays.items() if array is not None}
    identity = {"id": atlas.id, "subject": atlas.subject, "phase": atlas.phase, "frame": atlas.frame}
    return identity | {
        "landmarks": atlas.landmarks,
        "modalities": atlas.modalities,
        "annotated_values": atlas.annotated_values,
    }


def _unpack_atlas(
    stored: dict[str, Any], prefix: str, arrays: Arrays, modality_count: int, names: Mapping[int, str]
) -> Scan:
    values, affine = arrays["values"], validate_array(arrays[prefix + "affine"], "geometry", (4, 4))
    indices = validate_array(arrays[prefix + "labels"], "labels", (None,) * 3, get_index_dtype(values))
    require_valid(0 < indices.max() < len(values), "labels")
    require_valid(np.linalg.cond(affine[:3, :3]) < _MAX_CONDITION_NUMBER, "geometry")
    annotated_values = stored["annotated_values"]
    require_valid(annotated_values is None or set(annotated_values) <= set(values[1:].tolist()), "annotated values")
    grid, name = Grid(indices.shape, affine), f"atlas {stored['id']}"

    def extract_volume(key: str, dtype: type) -> np.ndarray:
        return validate_array(arrays.pop(prefix + key), prefix + key, grid.shape).astype(dtype, copy=False)

    def extract_mask(key: str) -> np.ndarray | None:
        return extract_volume(key, bool) if prefix + key in arrays else None

    def extract_image(index: int) -> Image:
        valid, fill = extract_mask(f"valid{index}"), extract_mask(f"fill{index}")
        return Image(extract_volume(f"image{index}", np.float32), grid, name, valid, fill=fill)

    return Scan(
        id=str(stored["id"]),
        channels=tuple(map(extract_image, range(modality_count))),
        labels=LabelMap(indices, values, grid, name, names=names),
        landmarks={key: np.array(point, float) for key, point in (stored["landmarks"] or {}).items()} or None,
        mask=extract_mask("mask"),
        subject=stored["subject"],
        phase=stored["phase"],
        frame=stored["frame"] and tuple(stored["frame"]),
        modalities=tuple(stored["modalities"]),
        annotated_values=None if annotated_values is None else tuple(annotated_values),
    )
