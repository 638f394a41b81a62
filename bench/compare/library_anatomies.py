"""Libraries of prostates, of head and neck CT, and of whole brains.

`prepare` and then `segment` run with default settings. Dice is the mean over the targets and the labels that they
have. Times are CPU time on one thread. Only the brains, which have about 140 labels, are given `--label-names`.
"""

import numpy as np

from bench.compare.library import run_prepare
from bench.harness import Context, ResultRow
from bench.pipelines import segment_and_score


def run_benchmark(context: Context) -> list[ResultRow]:
    return [row for dataset in ("prostate", "head_neck", "brain") for row in measure_library(context, dataset)]


def measure_library(context: Context, dataset: str) -> list[ResultRow]:
    directory, library = context.data_directory / dataset, context.work_directory / f"{dataset}.library"
    options = ("--label-names", directory / "label_names.csv") if dataset == "brain" else ()
    usage = run_prepare(directory / "atlases.csv", library, *options)
    run = segment_and_score(library, directory / "targets.csv", context.work_directory / dataset)
    times = f"{usage.cpu_seconds:.0f} s; {run.usage.cpu_seconds / len(run.dice):.1f} s"
    return [
        ResultRow(f"{dataset}: Dice", f"{np.nanmean(run.dice):.3f}"),
        ResultRow(f"{dataset}: time of `prepare`; of `segment` per target", times),
    ]
