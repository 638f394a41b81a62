"""The source of a job's atlases: manifests and library files, distinguished by content, and joined."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fusion_engine.core.images import Scan
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.fusion.settings import SIZE_SETTINGS
from fusion_engine.io.archive import is_archive
from fusion_engine.io.atlases import load_atlases
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.validation import check_exists
from fusion_engine.jobs.batch.hashing import hash_json
from fusion_engine.jobs.batch.rows import has_same_image
from fusion_engine.multiatlas.joining import join_atlases, make_unique_id
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.quality import Calibration
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.runtime.errors import InputError

log = logging.getLogger(__name__)

_NAMED_LABEL_SUFFIXES = (".nrrd", ".nhdr", ".dcm")  # of the label files that can have segment names


@dataclass(frozen=True)
class AtlasSource:
    """Manifests and library files whose images have not been read yet."""

    paths: tuple[Path, ...]
    rows: tuple[Row, ...]  # of all manifests, sorted by id, so that their order decides only named segments' values
    library_paths: tuple[Path, ...] = ()
    legend_path: Path | None = None

    @classmethod
    def from_paths(cls, paths: Sequence[Path], data_root: Path | None = None, legend_path: Path | None = None) -> Self:
        """Open `paths`. A later row with the id and the image of an earlier one replaces it."""
        paths = list(dict.fromkeys(paths))
        for path in paths:
            check_exists(path)
        if legend_path:
            read_legend(legend_path)  # an invalid file is reported before any image is read
        library_paths = [path for path in paths if is_archive(path)]
        rows = _join_rows(
            [read_manifest(path, data_root, labelled=True) for path in paths if path not in library_paths]
        )
        return cls(
            tuple(map(Path.absolute, paths)),
            rows,
            tuple(map(Path.absolute, library_paths)),
            legend_path and legend_path.absolute(),
        )

    @classmethod
    def from_path(cls, path: Path, data_root: Path | None = None) -> Self:
        return cls.from_paths([path], data_root)

    @classmethod
    def from_manifests(cls, paths: Sequence[Path], data_root: Path | None = None) -> Self:
        """Open `paths` as `from_paths` does, but reject a library."""
        if (source := cls.from_paths(paths, data_root)).library_paths:
            path = source.library_paths[0]
            raise InputError(f"{path}: is a library or another zip archive; give the manifest of the atlases")
        return source

    @classmethod
    def from_manifest(cls, path: Path, data_root: Path | None = None) -> Self:
        return cls.from_manifests([path], data_root)

    @property
    def path(self) -> Path:
        return self.paths[0]

    def list_files(self) -> list[Path]:
        """List the library files, the files that the manifests refer to, and the file of label names."""
        row_files = [file for row in self.rows for file in row.list_files(labels=True)]
        return [*self.library_paths, *row_files, *filter(None, [self.legend_path])]

    def hash_rows(self) -> dict[str, Any]:
        """Hash the manifests' metadata other than file contents, as an entry of a run's configuration."""
        hashes = {"atlas_rows": hash_json([[row.id, row.get_metadata()] for row in self.rows])}
        rows = sorted(self.rows, key=lambda row: row.index)
        if named_ids := [row.id for row in rows if row.get_labels_path().suffix.lower() in _NAMED_LABEL_SUFFIXES]:
            hashes["segment_order"] = hash_json(named_ids)
        return hashes

    def read_legend(self) -> LabelLegend | None:
        return read_legend(self.legend_path) if self.legend_path else None

    def load_scans(self) -> list[Scan]:
        """Load the manifests' atlases, in the canonical orientation."""
        atlases = load_atlases(self.rows)
        for index, atlas in enumerate(atlases):  # in place, so that memory never holds two copies of all
            atlases[index] = reorient_scan(atlas)
        return atlases

    def read_stored_library(self, include_learned: bool = True) -> StoredLibrary:
        """Read and join all sources. The first library gives the settings and, if `include_learned`, the corrector."""
        if not self.library_paths:
            return StoredLibrary.from_atlases(self.load_scans(), legend=self.read_legend())
        from fusion_engine.multiatlas.library_file import read_library

        stored = read_library(self.library_paths[0], include_learned)
        others = [read_library(path, include_learned=False) for path in self.library_paths[1:]]
        if added := [other.atlases for other in others] + ([self.load_scans()] if self.rows else []):
            stored = stored.with_atlases(join_atlases([stored.atlases, *added]))
        return stored.with_legend(self.read_legend()) if self.legend_path else stored

    def load_library(self, options: dict[str, Any] | None = None) -> Library:
        """Load the atlases as a library, with `options` overriding the stored ones."""
        return build_library(self.read_for_options(options or {}), options or {})

    def read_for_options(self, options: dict[str, Any]) -> StoredLibrary:
        """Read and join all sources, without the corrector if `options` name a method."""
        if self.library_paths and "method" in options:
            log.info("a method is named, so the library's corrector is not used")
        return self.read_stored_library("method" not in options)


def build_library(stored: StoredLibrary, options: dict[str, Any]) -> Library:
    """Prepare `stored` with `options` overriding its own. What it learned is not used if they name a method."""
    library = replace(stored, options=_merge_options(stored, options)).build_library("method" not in options)
    requested, calibrated = library.settings, SegmentSettings().apply_options(**stored.options)
    is_changed = (requested.registration, requested.fusion) != (calibrated.registration, calibrated.fusion)
    if stored.calibration and is_changed and "method" not in options:
        log.info("the library was prepared with other settings, so the predicted Dice is calibrated again")
        return replace(library, calibration=Calibration())
    return library


def _merge_options(stored: StoredLibrary, options: dict[str, Any]) -> dict[str, Any]:
    """Override the options of `stored`, and drop the windows that it chose for another method or dimensionality."""
    merged, own = (SegmentSettings().apply_options(**items) for items in (stored.options | options, stored.options))
    if (merged.fusion.method, merged.registration.slicewise) == (own.fusion.method, own.registration.slicewise):
        return stored.options | options
    dropped = set(SIZE_SETTINGS).intersection(stored.derived_options)
    return {name: value for name, value in stored.options.items() if name not in dropped} | options


def _join_rows(manifests: Sequence[Sequence[Row]]) -> tuple[Row, ...]:
    joined: dict[str, Row] = {}  # by id in lower case, since ids name files
    for index, row in enumerate(row for rows in manifests for row in rows):
        if (earlier := joined.get(row.id.casefold())) and has_same_image(earlier, row):
            log.info("%s: replaces the atlas of %s", row.location, earlier.location)
        elif earlier:
            row = replace(row, id=make_unique_id(row.id, joined))
        joined[row.id.casefold()] = replace(row, index=index)
    return tuple(sorted(joined.values(), key=lambda row: row.id))
