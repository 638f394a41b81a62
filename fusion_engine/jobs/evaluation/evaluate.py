"""The `evaluate` job: compare a directory of predictions with the true labels."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fusion_engine.analysis.comparison import Comparison, compare_instances, compare_labels
from fusion_engine.analysis.object_matching import ObjectCounts
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.label_matching import Annotation, match_labels
from fusion_engine.core.label_names import LabelTable, NameMatch, match_label_names
from fusion_engine.core.volume import Volume
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.manifest import Row, read_label_manifest
from fusion_engine.jobs.evaluation.label_pairs import LabelPair, load_label_pair, to_label_pair
from fusion_engine.jobs.evaluation.predictions import PredictionFinder
from fusion_engine.jobs.outputs import OutputGuard, Table
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

_MAX_CONCURRENT_IMAGES = 4  # labels are measured in parallel too, so more would only cost memory


@dataclass(frozen=True)
class FrameResult:
    """The comparison of one frame. A nonempty `message` says why its truth or prediction was unusable."""

    id: str
    frame: int | None  # of a cine, counting from 1
    comparison: Comparison | None  # None if the truth itself could not be read
    message: str = ""
    names: Mapping[int, str] = field(default_factory=dict)  # by label value
    origin_columns: Mapping[str, str] = field(default_factory=dict)  # `run` and `edited`, if they apply
    objects: ObjectCounts | None = None  # if instances are compared

    def to_rows(self) -> Table:
        """Return one table row per label, or a single row with no label if there is nothing to measure."""
        labels = self.comparison.labels if self.comparison else {}
        rows: Table = [
            {"label": label, **labels[label]} | ({"name": self.names.get(label)} if self.names else {})
            for label in labels
        ]
        rows = rows or [dict.fromkeys(["label", "dice", "jaccard"])]
        object_cells = self.objects.to_metrics() if self.objects else {}
        shared_cells = {**object_cells, "frame": self.frame, "message": self.message, **self.origin_columns}
        return [{"id": self.id, **row, **shared_cells} for row in rows]


def evaluate_predictions(
    truth: Path,
    predictions: Path,
    out: Path | None = None,
    border: int = 0,
    data_root: Path | None = None,
    overwrite: bool = False,
    runs: Collection[str] = (),
    label_names: Path | None = None,
    instances: bool = False,
) -> list[FrameResult]:
    """Compare `predictions` with `truth`, and write the scores to the CSV file `out` if it is set.

    A missing or unusable prediction counts as empty, so that it cannot raise a mean. Background within `border`
    pixels of the true labels is not counted. Predictions of several runs are rejected, unless `runs` selects.
    With `instances`, both hold one id per object: the objects are matched, and their union is compared as label 1.
    """
    rows = read_label_manifest(truth, data_root)
    finder = PredictionFinder(predictions, rows, instances)
    row_files = [file for row in rows for file in row.list_files(labels=True)]
    guard = OutputGuard([truth, *row_files, *finder.list_files(), *filter(None, [label_names])], overwrite)
    guard.check_paths([out])
    legend = read_legend(label_names) if label_names else LabelLegend()
    results = _evaluate_rows(finder.select_rows(rows, runs), finder, border, legend, instances)
    _warn_unmatched_labels(results)
    if not instances and any(map(finder.has_instances, rows)):
        log.warning("%s has instance maps; if the truth has one id per object, pass --instances", predictions)
    if out:
        guard.write_table(out, [row for result in results for row in result.to_rows()])
    return results


def evaluate_volumes(
    predicted: Volume,
    truth: Volume,
    mask: Volume | None = None,
    border: int = 0,
    legend: LabelLegend | None = None,
    instances: bool = False,
    annotated_values: tuple[int, ...] | None = None,
    annotated_names: tuple[str, ...] = (),
) -> Table:
    """Return the command's rows, per frame and label, for label maps in memory. Raise `InputError` for bad input."""
    path = Path(truth.name)
    row = Row(truth.name, path, path, annotated_values=annotated_values, annotated_names=annotated_names)
    results = _compare_frames(row, to_label_pair(predicted, truth, mask, instances), None, border, instances)
    names = legend.names if legend else {}
    return [cells for result in results for cells in replace(result, names={**result.names, **names}).to_rows()]


def _evaluate_rows(
    rows: Sequence[Row], finder: PredictionFinder, border: int, legend: LabelLegend, instances: bool
) -> list[FrameResult]:
    """Compare each row. A row with segment names waits for a second pass, once the names of all rows are known."""
    tables: dict[int, tuple[LabelTable, LabelTable]] = {}  # of the truth and the prediction, by row index

    def evaluate_row(index: int, match: NameMatch | None = None) -> list[FrameResult]:
        row = rows[index]
        try:
            pair = load_label_pair(row, finder, instances)
            tables[index] = pair.truth[0].table, pair.predicted[0].table
            if match is None and (row.annotated_names or any(table.names for table in tables[index])):
                return []
            run_names, origin_columns = finder.read_legend(row).names, finder.get_origin_columns(row)
            results = [
                replace(result, names={**(result.names or run_names), **legend.names}, origin_columns=origin_columns)
                for result in _compare_frames(row, pair, match, border, instances)
            ]
        except InputError as error:
            log.error("%s is skipped: %s", row.location or row.id, error)
            results = [FrameResult(row.id, None, None, str(error))]
        advance()
        return results

    def finish_row(index: int) -> list[FrameResult]:
        return first_results[index] or evaluate_row(index, matches[index])

    with track_progress("Evaluating", len(rows)) as advance:
        first_results = map_parallel(evaluate_row, range(len(rows)), max_concurrency=_MAX_CONCURRENT_IMAGES)
        matches = _match_row_names(tables)
        row_results = map_parallel(finish_row, range(len(rows)), max_concurrency=_MAX_CONCURRENT_IMAGES)
    return [result for frames in row_results for result in frames]


def _match_row_names(tables: Mapping[int, tuple[LabelTable, LabelTable]]) -> dict[int, NameMatch]:
    """Return the (truth, prediction) mappings of each row to one numbering, which the first truth decides."""
    indices = sorted(tables)
    names, mappings = match_label_names([tables[index][side] for side in (0, 1) for index in indices])
    return {index: NameMatch(names, mappings[rank :: len(indices)]) for rank, index in enumerate(indices)}


def _warn_unmatched_labels(results: Sequence[FrameResult]) -> None:
    """Warn about labels that occur in only one of the truth and the prediction."""
    unmatched = [
        f"{result.names.get(label) or f'label {label}'} of {result.id}"
        for result in results
        if result.comparison and not result.message
        for label, measures in result.comparison.labels.items()
        if math.isnan(measures["hausdorff_mm"])
    ]
    if unmatched:
        log.warning(
            "only the truth or only the prediction has %s%s: Dice is 0, and there are no distances",
            unmatched[0],
            f", and {len(unmatched) - 1} more" if unmatched[1:] else "",
        )


def _compare_frames(
    row: Row, pair: LabelPair, match: NameMatch | None, border: int, instances: bool
) -> list[FrameResult]:
    """Compare the one frame of `pair`, or those frames of a cine whose truth has labels."""
    if pair.message:
        log.error("%s counts as empty: %s", row.location or row.id, pair.message)
    is_cine = len(pair.truth) > 1
    labeled = [index for index, frame in enumerate(pair.truth) if not is_cine or frame.indices.any()]
    if not labeled:
        raise InputError(f"{row.labels}: no frame has labels")
    if len(labeled) < len(pair.truth):
        log.info("%s: comparing the %d of %d frames with labels", row.id, len(labeled), len(pair.truth))
    results = []
    for index in labeled:
        frame, mask = index + 1 if is_cine else None, pair.masks[index]
        if instances:
            comparison, objects = compare_instances(pair.truth[index], pair.predicted[index], mask, border)
            results.append(FrameResult(row.id, frame, comparison, pair.message, objects=objects))
            continue
        annotation = Annotation(pair.truth[index], row.annotated_values, row.annotated_names)
        (truth, annotated, _), (predicted, *_) = match_labels([annotation, Annotation(pair.predicted[index])], match)
        if annotated is not None and not {0, *annotated}.issuperset(predicted.values.tolist()):
            log_once(truth.name, "predicted labels that the truth does not annotate are not scored", logging.INFO)
        comparison = compare_labels(truth, predicted, mask, border, annotated)
        results.append(FrameResult(row.id, frame, comparison, pair.message, truth.names))
    return results
