"""The `accurate` preset of `prepare`.

The library has all of ACDC's atlases. Dice is given as right ventricle / myocardium / left ventricle, on the 40 target
frames. Times are CPU time on one thread. [Libraries](library.md) has the default preset.
"""

from bench.compare.library import run_prepare
from bench.harness import Context, ResultRow
from bench.pipelines import format_dice, segment_and_score


def run_benchmark(context: Context) -> list[ResultRow]:
    acdc, library = context.data_directory / "acdc", context.work_directory / "accurate.library"
    usage = run_prepare(acdc / "atlases.csv", library, "--preset", "accurate")
    run = segment_and_score(library, acdc / "targets.csv", context.work_directory / "accurate")
    return [
        ResultRow("Dice", format_dice(run.dice)),
        ResultRow("Time per frame of the batch", f"{run.usage.cpu_seconds / len(run.dice):.2g} s"),
        ResultRow("`prepare`: time", f"{usage.cpu_seconds:.0f} s"),
    ]
