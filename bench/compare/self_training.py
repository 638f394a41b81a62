"""A library of five hearts, with and without unlabelled images.

The five subjects are evenly spaced in ACDC's list of atlases. The unlabelled images are the 40 target frames, on which
the mean Dice is measured. Times are CPU time on one thread; the second is that of continuing from the first library.
"""

from bench.compare.few_atlases import write_subset
from bench.compare.library import run_prepare
from bench.harness import Context, ResultRow
from bench.pipelines import segment_and_score
from fusion_engine.multiatlas.library_file import read_report


def run_benchmark(context: Context) -> list[ResultRow]:
    targets, directory = context.data_directory / "acdc/targets.csv", context.work_directory
    atlases, results = write_subset(context, "acdc", 5), []
    for name, options in (("5 subjects", ()), ("5 subjects and unlabelled images", ("--unlabelled-images", targets))):
        usage = run_prepare(atlases, library := directory / f"{name}.library", *options)
        dice, atlases = segment_and_score(library, targets, directory / name).dice, library
        results.append(ResultRow(f"{name}: Dice; time of `prepare`", f"{dice.mean():.3f}; {usage.cpu_seconds:.0f} s"))
    return [
        *results,
        ResultRow("Unlabelled images that were learned from", str(read_report(atlases)["unlabelled_images"])),
    ]
