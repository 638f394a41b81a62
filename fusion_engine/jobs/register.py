"""The `register` job: warp atlases onto each target, and write them for any fusion program."""

import logging
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.images import LabelMap
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.manifest import Row
from fusion_engine.io.names import escape_file_name
from fusion_engine.io.tables import LIST_SEPARATOR, write_table
from fusion_engine.io.writing import write_image, write_labels
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import Outcome, Worker
from fusion_engine.jobs.subject_cache import SubjectCache
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.pipeline import RegisteredFrame
from fusion_engine.multiatlas.quality import QualityMetrics
from fusion_engine.runtime.errors import InputError, OutputError
from fusion_engine.runtime.log import log_once
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)

_HDF5_LOCK = threading.Lock()  # the HDF5 library in SimpleITK is not thread-safe


@dataclass(frozen=True)
class RegisterJob:
    """A `Job` that writes each target's warped atlases, and a manifest of them, to `<id>/`."""

    atlases: AtlasSource
    options: dict[str, Any]

    def get_settings(self) -> dict[str, Any]:
        return {"command": "register", **self.options, **self.atlases.hash_rows()}

    def list_inputs(self) -> list[Path]:
        return self.atlases.list_files()

    def list_outputs(self, row: Row) -> list[str]:
        return [f"{row.stem}/atlases.csv"]

    def load_worker(self) -> Worker:
        stored = self.atlases.read_stored_library(include_learned=False)
        stored = replace(stored, options=stored.options | self.options).choose_settings()
        library = replace(stored, mirror_pairs=None).build_library()  # a transform must refer to the user's image
        return Worker(lambda rows: partial(self._register_row, SubjectCache(library, rows)))

    def _register_row(self, subject: SubjectCache, row: Row, out: Path) -> Outcome:
        frames = subject.get_frames(row)
        if len(frames) > 1:
            raise InputError(f"{row.image}: has {len(frames)} frames; select one in a `frame` column, counting from 1")
        library, alignment, [manifest] = subject.get_library(), subject.get_alignment(row), self.list_outputs(row)
        settings = library.settings.registration
        registered = library.segmenter.register_atlases(frames[0], alignment, settings, full_grid=True)
        log_once(row.id, library.describe_registration(registered.problem), logging.INFO)
        write_atlas = partial(_write_atlas, out / row.stem, row, library, registered)
        ranks = _list_labeled_ranks(row, library, registered)
        table = map_parallel(write_atlas, ranks)
        if annotated_values := _list_annotated_values(registered):
            for cells, rank in zip(table, ranks):
                cells["annotated_labels"] = LIST_SEPARATOR.join(map(str, annotated_values[rank]))
        write_table(out / manifest, table)
        metrics = QualityMetrics(1.0, registered.similarity)  # without fusion, only the similarity can raise a warning
        warnings = library.calibration.list_warnings([metrics], alignment.score)
        return Outcome("suspect" if warnings else "ok", "; ".join(warnings), {"atlases": manifest})


def _list_labeled_ranks(row: Row, library: Library, registered: RegisteredFrame) -> list[int]:
    """List the ranks of the warped atlases that have a label on the target's grid: `fuse` rejects any other."""
    ranks = [rank for rank, labels in enumerate(registered.warped.labels) if labels.any()]
    if not ranks:
        raise InputError(f"{row.image}: the labels of all warped atlases fall outside the image")
    if omitted := np.delete(registered.warped.selected, ranks).tolist():
        atlas_ids = ", ".join(library.segmenter.atlas_infos[index].id for index in omitted)
        log.warning("%s: atlas %s has no label inside the image, and is not written", row.id, atlas_ids)
    return ranks


def _write_atlas(directory: Path, row: Row, library: Library, registered: RegisteredFrame, rank: int) -> dict[str, Any]:
    """Write the images, labels, mask and transform of the warped atlas at `rank`, and return its manifest row."""
    target, warped = registered.target, registered.warped
    order, atlas = find_canonical_reordering(target.grid), library.segmenter.atlas_infos[warped.selected[rank]]
    cells = {"id": atlas.id, "subject": atlas.subject or "", "phase": atlas.phase or ""}
    image_columns = ["image", *(f"image_{modality}" for modality in row.modalities)]
    cells |= {column: escape_file_name(f"atlas_{atlas.id}_{column}.nii.gz") for column in (*image_columns, "labels")}
    for column, voxels in zip(image_columns, warped.images[rank]):
        write_image(directory / cells[column], order.restore_array(voxels), target.image)
    indices = order.restore_array(warped.labels[rank])
    labels = LabelMap(indices, registered.label_values, target.grid, names=library.label_names)
    write_labels(directory / cells["labels"], labels, target.image)
    if (known := registered.problem.known) is not None:
        cells["mask"] = escape_file_name(f"atlas_{atlas.id}_mask.nii.gz")
        write_image(directory / cells["mask"], order.restore_array(known[rank]), target.image)
    cells["transform"] = escape_file_name(f"atlas_{atlas.id}_transform.h5")
    _write_transform(directory / cells["transform"], registered, rank)
    return cells | {"nmi": round(float(warped.similarity[rank]), 5)}


def _write_transform(path: Path, registered: RegisteredFrame, rank: int) -> None:
    import SimpleITK as sitk

    transform = registered.build_sitk_transform(rank)
    with write_atomically(path) as temporary_path, _HDF5_LOCK:
        try:
            sitk.WriteTransform(transform, temporary_path)
        except RuntimeError as error:
            raise OutputError(f"{path}: cannot be written: {str(error).splitlines()[-1]}") from error


def _list_annotated_values(registered: RegisteredFrame) -> list[list[int]]:
    """List the label values that each warped atlas annotates; none if a manifest needs no such column.

    It needs one if an atlas lacks a label, even one that it annotates: `fuse` would otherwise have to infer why.
    """
    values, annotated, label_maps = registered.label_values, registered.problem.annotated, registered.warped.labels
    if annotated is None:
        if all(count_voxels(labels, len(values))[1:].all() for labels in label_maps):
            return []
        annotated = np.ones((len(label_maps), len(values)), bool)
    return [values[1:][flags[1:]].tolist() for flags in annotated]
