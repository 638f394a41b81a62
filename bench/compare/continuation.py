"""Adding one subject to a library.

The library of ACDC's 50 atlas subjects is continued with the first target subject. The peer is the full `prepare` of
the 50. Dice is the mean over the 38 frames of the other target subjects. Times are CPU time on one thread.
"""

from bench.compare.library import run_prepare
from bench.harness import Context, ResultRow, compare_times
from bench.pipelines import segment_and_score
from fusion_engine.io.manifest import read_manifest

PEER = "full `prepare`"


def run_benchmark(context: Context) -> list[ResultRow]:
    acdc, directory = context.data_directory / "acdc", context.work_directory
    rows = read_manifest(acdc / "targets.csv", labelled=True)
    added = context.write_manifest("added.csv", [row for row in rows if row.subject == rows[0].subject])
    targets = context.write_manifest("others.csv", [row for row in rows if row.subject != rows[0].subject])
    full = run_prepare(acdc / "atlases.csv", directory / "full.library")
    full_dice = segment_and_score(directory / "full.library", targets, directory / "full").dice.mean()
    continued = run_prepare(directory / "full.library", directory / "continued.library", "--atlases", added)
    dice = segment_and_score(directory / "continued.library", targets, directory / "continued").dice.mean()
    return [
        compare_times("Time", continued.cpu_seconds, full.cpu_seconds, PEER),
        ResultRow("Dice", f"{dice:.4f}", f"{PEER}: {full_dice:.4f}"),
    ]
