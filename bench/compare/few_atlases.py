"""Libraries of few atlases, and of hippocampi.

Each row gives the mean Dice, over all labels and targets, of `segment` from a library with default settings.
The baseline is `segment --method jlf` from the same atlases. The five subjects are evenly spaced in the list
of atlases.
"""

from pathlib import Path

import numpy as np

from bench.harness import PROGRAM, Context, ResultRow, run_process
from bench.pipelines import segment_and_score
from fusion_engine.io.manifest import read_manifest
from fusion_engine.jobs.cross_validation.subjects import get_subject


def run_benchmark(context: Context) -> list[ResultRow]:
    results = []
    for dataset, count in (("acdc", 5), ("hippocampus", 5), ("hippocampus", 60)):
        name, directory = f"{dataset}, {count} subjects", context.data_directory / dataset
        atlases = write_subset(context, dataset, count)
        library = context.work_directory / f"{name}.library"
        run_process(PROGRAM, "prepare", "--atlases", atlases, "--out", library)
        library_run = segment_and_score(library, directory / "targets.csv", context.work_directory / name)
        jlf_run = segment_and_score(
            atlases, directory / "targets.csv", context.work_directory / f"{name}, jlf", "--method", "jlf"
        )
        results.append(ResultRow(name, f"{np.mean(library_run.dice):.3f}", f"our `jlf`: {np.mean(jlf_run.dice):.3f}"))
    return results


def write_subset(context: Context, dataset: str, count: int) -> Path:
    """Write the manifest of `count` evenly spaced atlas subjects of `dataset`, and return its path."""
    rows = read_manifest(context.data_directory / dataset / "atlases.csv", labelled=True)
    subjects = list(dict.fromkeys(map(get_subject, rows)))
    selected = subjects[:: len(subjects) // count][:count]
    return context.write_manifest(f"{dataset}_{count}.csv", [row for row in rows if get_subject(row) in selected])
