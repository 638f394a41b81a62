"""The `measure` job: volumes per label and frame, or heart function per subject."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.core.images import merge_label_values
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume, split_frames
from fusion_engine.imaging.conversion import to_labels
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.manifest import Row, read_label_manifest
from fusion_engine.jobs.batch.summary import SUMMARY_FILE, read_summary
from fusion_engine.jobs.evaluation.heart_function import build_function_table, compute_function
from fusion_engine.jobs.evaluation.run_results import RunResults, read_result_rows
from fusion_engine.jobs.evaluation.statuses import RunStatuses
from fusion_engine.jobs.evaluation.volumes import TableRow, measure_frames, measure_rows
from fusion_engine.jobs.outputs import OutputGuard


def measure_labels(
    source: Path,
    roles: CardiacLabels,
    out: Path | None = None,
    plot: Path | None = None,
    data_root: Path | None = None,
    overwrite: bool = False,
    runs: Collection[str] = (),
    label_names: Path | None = None,
) -> list[TableRow]:
    """Return one row per frame and label or, if `roles` are set, one per subject; write `out` and `plot` if set.

    `source` is a label map, a manifest, a run's summary.csv or its output directory. Label maps of several runs
    in one directory are rejected, unless `runs` selects.
    """
    if (source / SUMMARY_FILE).is_file():
        source = source / SUMMARY_FILE
    summary = read_summary(source)  # its failed rows have no labels, so it is read as a plain manifest
    rows = (read_result_rows if summary else read_label_manifest)(source, data_root)
    row_files = [file for row in rows for file in row.list_files(labels=True)]
    guard = OutputGuard([source, *row_files, *filter(None, [label_names])], overwrite)
    guard.check_paths([out, plot])
    results = RunResults(row.labels for row in rows if row.labels and summary.get(row.id, {}).get("status") != "failed")
    excluded = results.select_runs(runs)
    statuses, legend = RunStatuses(summary, results.origins), read_legend(label_names) if label_names else None
    measurements = measure_rows([row for row in rows if row.labels not in excluded], roles, statuses, results, legend)
    if roles.labels:
        table = build_function_table(measurements, roles, results)
    else:
        table = [row | results.get_origin_columns(item.row.labels) for item in measurements for row in item.to_rows()]
    if out:
        guard.write_table(out, table)
    if plot:
        from fusion_engine.jobs.evaluation.volume_curves import plot_volumes

        plot_volumes(plot, measurements, roles, guard)
    return table


def measure_volume(
    labels: Volume, legend: LabelLegend | None = None, roles: CardiacLabels | None = None
) -> list[TableRow]:
    """Return the command's rows for a label map in memory: per frame and label or, with `roles`, a single one."""
    frames, roles = merge_label_values([to_labels(frame) for frame in split_frames(labels)]), roles or CardiacLabels()
    path = Path(labels.name)
    measurement = measure_frames(Row(labels.name, path, path), frames, roles, {})
    measurement = replace(measurement, legend=measurement.legend.merge(legend))
    return [compute_function([measurement], roles)] if roles.labels else measurement.to_rows()
