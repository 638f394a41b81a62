"""The predicted Dice and the status.

`segment` runs with default settings. A result's Dice is the mean over its labels. A *bad* result is 0.15 or more
under the median of its row, and a *good* one is above that median. A *poor* structure has a Dice under 0.5.

Few targets are bad, so the rows "with atlases" add each atlas, segmented from the others. The
[method's](../methods/status.md) constants were fitted to such held-out atlases, and not to the targets. One
`head_neck` target prompted a change: the four atlases of the prediction are chosen after warping, not before.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness import PROGRAM, Context, format_table, run_process
from bench.pipelines import run_segment
from fusion_engine.io.manifest import Row, read_manifest
from tests.support.files import read_table

_BAD_MARGIN, _POOR_DICE = 0.15, 0.5
_SMALL_SETS = "prostate", "head_neck"
_HEADER = (
    "Data",
    "Results",
    "Dice",
    "Mean error of the predicted Dice",
    "Bad and `ok`",
    "Good and `suspect`",
    "Poor structures that are `ok`",
)


class _Result(NamedTuple):
    """One target's true Dice, and what `segment` said of it."""

    dice: float
    predicted_dice: float
    is_ok: bool
    poor_structures_ok: list[bool]


def run_benchmark(context: Context) -> str:
    rows = []
    for name in (*_SMALL_SETS, "hippocampus", "acdc", "brain"):
        atlases, targets = (
            context.data_directory / name / "atlases.csv",
            context.select_targets(f"{name}/targets.csv", 13),
        )
        held_out = read_manifest(atlases, labelled=True) if name in _SMALL_SETS else []
        results = _segment_and_score(context, name, atlases, targets + held_out)
        rows.append(_format_row(f"`{name}`", results[: len(targets)]))
        if held_out:
            rows.append(_format_row(f"`{name}`, with atlases", results))
        if held_out and context.full:
            library = context.work_directory / f"{name}.library"
            run_process(PROGRAM, "prepare", "--atlases", atlases, "--out", library, "--threads", 1)
            rows.append(_format_row(f"`{name}`, library", _segment_and_score(context, library.name, library, targets)))
    return format_table(_HEADER, rows)


def _segment_and_score(context: Context, name: str, atlases: Path, targets: list[Row]) -> list[_Result]:
    manifest, output = context.write_manifest(f"{name}.csv", targets), context.work_directory / f"{name} run"
    run_segment(atlases, manifest, output)
    run_process(PROGRAM, "evaluate", "--truth", manifest, "--predictions", output, "--out", output / "scores.csv")
    summary, scores = (
        {entry["id"]: entry for entry in read_table(output / "summary.csv")},
        read_table(output / "scores.csv"),
    )
    statuses = {(entry["id"], entry["label"]): entry["status"] for entry in read_table(output / "structures.csv")}

    def collect_result(row: Row) -> _Result:
        dice = {(row.id, entry["label"]): float(entry["dice"]) for entry in scores if entry["id"] == row.id}
        poor = [statuses[key] == "ok" for key, value in dice.items() if value < _POOR_DICE and key in statuses]
        entry = summary[row.id]
        return _Result(
            float(np.mean(list(dice.values()))), float(entry["predicted_dice"]), entry["status"] == "ok", poor
        )

    return list(map(collect_result, targets))


def _format_row(name: str, results: list[_Result]) -> list[str]:
    dice, predicted, is_ok = (np.array(column) for column in list(zip(*results))[:3])
    median, poor = np.median(dice), [flag for result in results for flag in result.poor_structures_ok]
    counted = is_ok[dice <= median - _BAD_MARGIN], ~is_ok[dice > median], poor
    return [
        name,
        str(len(dice)),
        f"{dice.min():.2f} to {dice.max():.2f}",
        f"{np.abs(predicted - dice).mean():.3f}",
        *(f"{np.count_nonzero(flags)} of {len(flags)}" for flags in counted),
    ]
