"""`fe.evaluate` and `fe.measure`: the commands' tables for one label map, by label value."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.api.arguments import load_legend
from fusion_engine.api.geometry import ArrayGeometry
from fusion_engine.api.result import Result, convert_result
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume, split_frames
from fusion_engine.io.manifest import parse_annotated_labels
from fusion_engine.io.names import AnyPath
from fusion_engine.io.reading import read_label_volume
from fusion_engine.jobs.evaluation.evaluate import evaluate_volumes
from fusion_engine.jobs.evaluation.measure import measure_volume
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import use_thread_budget
from fusion_engine.runtime.validation import check_integer

_ROW_COLUMNS = ("id", "subject", "status", "message")  # they describe a manifest row, not a label
_LABEL_COLUMNS = ("label", "name")  # they are the same in every frame


def evaluate(
    predicted: Any,
    truth: Any,
    *,
    spacing: Sequence[float] | None = None,
    mask: Any = None,
    border: int = 0,
    annotated_labels: Iterable[int | str] | None = None,
    instances: bool = False,
    label_names: AnyPath | Mapping[int, str] | None = None,
    threads: int | None = None,
) -> dict[int, dict[str, Any]]:
    """Compare a label map with the truth, as ``fusion-engine evaluate`` does.

    Parameters
    ----------
    predicted, truth : image or Result
        Label maps on one grid: paths, NumPy arrays, or SimpleITK, nibabel or ANTsPy images.
    spacing : sequence of float, optional
        The voxel size of NumPy arrays in millimetres, in the order of their spatial axes, for the distances.
        Default: that of the other label map, or 1 mm.
    mask : image, optional
        Voxels where it is 0 are not compared.
    border : int, default 0
        Ignore the background within this many pixels of the true labels.
    annotated_labels : iterable of int or str, optional
        The label values or names that `truth` annotates. The others are not scored. Default: all.
    instances : bool, default False
        Both hold one id per object. Their unions are compared as label 1, which also has the object scores.
    label_names : path or dict, optional
        A file of names, as for `--label-names`, or the names by label value.
    threads : int, optional
        The number of threads. Default: the cores that the process may use.

    Returns
    -------
    dict of int to dict
        For each label but 0 that either map has, the command's columns, such as `dice`, `jaccard` and
        `hausdorff95_mm`. For a cine, each measure is a list, over the frames that `frame` lists.

    Raises
    ------
    InputError
        If a label map cannot be read, or the grids differ.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> truth = np.array([[0, 2, 2, 2], [0, 0, 0, 0]])
    >>> scores = fe.evaluate(np.array([[0, 2, 0, 0], [0, 0, 0, 0]]), truth, spacing=(1, 0.5))
    >>> scores[2]["dice"], scores[2]["hausdorff_mm"]
    (0.5, 1.0)
    """
    check_integer("border", border, 0)
    geometry, legend = ArrayGeometry(spacing), load_legend(label_names)
    with deduplicate_logs(), use_thread_budget(threads):
        values, names = parse_annotated_labels(annotated_labels)
        predicted_volume = _load_labels(predicted, geometry, "predicted")
        truth_volume = _load_labels(truth, geometry, "truth", predicted_volume, [*(values or ()), *names])
        if not _is_calibrated(truth_volume) and predicted_volume.grid.shape == truth_volume.grid.shape:
            truth_volume = replace(truth_volume, grid=predicted_volume.grid)
        is_renumbered = truth_volume.header.segment_names and predicted_volume.header.segment_names
        if isinstance(predicted, Result) and not is_renumbered:
            legend = LabelLegend(predicted.label_names).merge(legend)
        mask_volume = None if mask is None else geometry.load_volume(mask, "the mask")
        rows = evaluate_volumes(predicted_volume, truth_volume, mask_volume, border, legend, instances, values, names)
    return _group_by_label(rows, truth_volume)


def measure(
    labels: Any,
    *,
    spacing: Sequence[float] | None = None,
    cavity: int | None = None,
    myocardium: int | None = None,
    right_cavity: int | None = None,
    label_names: AnyPath | Mapping[int, str] | None = None,
    threads: int | None = None,
) -> dict[Any, Any]:
    """Measure the volume of each label, or a heart's function, as ``fusion-engine measure`` does.

    Parameters
    ----------
    labels : image or Result
        A path, a NumPy array in (y, x), (z, y, x) or (t, z, y, x) order, or a SimpleITK, nibabel or ANTsPy image.
    spacing : sequence of float, optional
        The voxel size of a NumPy array in millimetres, in the order of its spatial axes. Default: 1 mm.
    cavity, myocardium, right_cavity : int, optional
        The label values of the left ventricle's cavity, its myocardium and the right ventricle's cavity.
    label_names : path or dict, optional
        A file of names, as for `--label-names`, or the names by label value.
    threads : int, optional
        The number of threads. Default: the cores that the process may use.

    Returns
    -------
    dict
        For each label but 0, the command's columns, such as `voxels` and `volume_ml`. For a cine, each measure is
        a list, over the frames that `frame` lists. If a label of the heart is given, the dict instead has the
        columns of the subject, such as `edv_ml`, `esv_ml`, `ef_percent` and `lvm_g`.

    Raises
    ------
    InputError
        If the label map cannot be read, or lacks a given label of the heart.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> labels = np.zeros((4, 10, 10), np.uint8)
    >>> labels[1:3, :5] = 3
    >>> fe.measure(labels, spacing=(10, 2, 2))[3]["volume_ml"]
    4.0
    """
    roles, legend = CardiacLabels(cavity, myocardium, right_cavity), load_legend(label_names)
    with deduplicate_logs(), use_thread_budget(threads):
        volume = _load_labels(labels, ArrayGeometry(spacing), "labels")
        if isinstance(labels, Result):
            legend = LabelLegend(labels.label_names).merge(legend)
        rows = measure_volume(volume, legend, roles)
    return rows[0] if roles.labels else _group_by_label(rows, volume)


def _load_labels(
    source: Any, geometry: ArrayGeometry, name: str, like: Volume | None = None, selection: Sequence[int | str] = ()
) -> Volume:
    """Convert any label map. Of a DICOM SEG or RTSTRUCT, the segments in `selection` are put on the grid of `like`."""
    if isinstance(source, str | PathLike):
        return read_label_volume(source, like, selection)
    return convert_result(source) if isinstance(source, Result) else geometry.load_volume(source, name)


def _is_calibrated(volume: Volume) -> bool:
    return volume.header.has_world_coordinates or bool(volume.header.unit)


def _group_by_label(rows: Sequence[Mapping[str, Any]], volume: Volume) -> dict[int, dict[str, Any]]:
    """Index the table `rows` by label. If `volume` is a cine, join the cells of each label's frames in lists."""
    is_cine = len(split_frames(volume)) > 1
    table: dict[int, dict[str, Any]] = {}
    for row in rows:
        if not isinstance(row["label"], int):  # the blank row of a frame without labels
            continue
        cells = table.setdefault(row["label"], {})
        for column, value in row.items():
            if column in _ROW_COLUMNS or (column in ("frame", "phase") and not is_cine):
                continue
            if is_cine and column not in _LABEL_COLUMNS:
                cells.setdefault(column, []).append(value)
            else:
                cells[column] = value
    return table
