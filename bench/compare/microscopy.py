"""Microscopy against a pixel forest.

Both classifiers train on each set's training images and segment its test images. Times are the CPU time of
complete processes on one thread, with compiled kernels cached; a ratio below 1 means that fusion-engine takes
longer. fusion-engine uses its default settings, and `--preset fast` where a row says so. The pixel forest follows
ilastik's method: scikit-image's multi-scale features (σ from 1 to 16), and a random forest of 100 trees of depth
16 trained on 100,000 pixels.

IoU is the Jaccard index over all pixels. VOC, as in the KernelBoost report, ignores a one-pixel border around the
reference labels. NIH-3T3 (its first ten test images) and MoNuSeg are means over images, and the other sets pool
their pixels. "Expected" is the IoU that `train` prints, from held-out training labels. The network's settings were
compared on held-out training images, but a first MoNuSeg test score prompted stronger augmentation and more mirrored
views. Test scores also [influenced two of KernelBoost's settings](ablation.md).

Scribbles cover 1% of the training pixels, in strokes of 40 × 2 pixels that lie anywhere, so that some cross label
boundaries. The 100-megapixel stack is CA1's test stack, repeated. `--full` adds scribbles on all sets, strokes that
stay inside each label, and wall times on two threads, which need two idle cores.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from bench.harness import PROGRAM, Context, ResultRow, Usage, compare_times, run_process
from bench.microscopy_sets import DATASETS, format_scores
from bench.scribbles import UNLABELED, write_scribbles
from fusion_engine.core.images import LabelMap
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_labels
from fusion_engine.pixel_classification.model_file import load_model
from fusion_engine.pixel_classification.unet.model import NetworkModel

PEER = (sys.executable, Path(__file__).parents[1] / "peers" / "pixel_forest.py")
PEER_NAME = "pixel forest"
_SPLITS = "train", "test"
_WARM_UP_OPTIONS = ("--trees", 40, "--levels", 1, "--step", 8), ("--training-steps", 2)


def _run_train(manifest: Path, model: Path, *options: object, threads: int = 1) -> Usage:
    model.unlink(missing_ok=True)  # `train` would keep one that was made from the same inputs
    arguments = ("--images", manifest, "--out", model, "--overwrite", "--threads", threads, *options)
    return run_process(PROGRAM, "train", *arguments)


def _run_predict(images: Path, model: Path, output: Path, threads: int = 1) -> Usage:
    arguments = ("--model", model, "--images", images, "--out", output, "--threads", threads)
    return run_process(PROGRAM, "predict", *arguments)


class _Result(NamedTuple):
    """One classifier's training and test run."""

    training: Usage
    prediction: Usage
    labels: list[LabelMap]


class _Trial:
    """The training and test manifests of one data set, in a directory of their own."""

    def __init__(self, context: Context, name: str, inside: bool | None = None) -> None:
        """`inside` selects scribbles, as in `write_scribbles`; None keeps the full labels."""
        context = replace(
            context, work_directory=context.work_directory / (name if inside is None else f"{name} {inside}")
        )
        self.dataset, self.directory, self._has_scribbles = DATASETS[name], context.work_directory, inside is not None
        self.directory.mkdir(exist_ok=True)
        rows, tests = (read_manifest(context.data_directory / name / f"{s}.csv", labelled=True) for s in _SPLITS)
        rows = rows if inside is None else write_scribbles(rows, inside, self.directory / "scribbles")
        self._tests = tests[:10]
        self._manifests = context.write_manifest("train.csv", rows), context.write_manifest("test.csv", self._tests)
        self.truths = [read_labels(row.labels) for row in self._tests]

    def run_engine(self, preset: str) -> _Result:
        model, (train, test) = self.directory / f"{preset}.model", self._manifests
        trained = _run_train(train, model, "--preset", preset, *["--unlabelled", UNLABELED] * self._has_scribbles)
        _run_predict(test, model, self.directory / f"{preset} warm")
        return self._read_result(trained, _run_predict(test, model, self.directory / preset), preset)

    def run_peer(self) -> _Result:
        model, (train, test) = self.directory / "forest.model", self._manifests
        trained = run_process(*PEER, "train", train, model, *[UNLABELED] * self._has_scribbles)
        return self._read_result(
            trained, run_process(*PEER, "predict", test, model, self.directory / "forest"), "forest"
        )

    def format_metric(self, result: _Result) -> str:
        scores = self.dataset.compute_metric(self.truths, result.labels)
        return format_scores(scores) + f", mean {scores.mean():.3f}" * (len(scores) > 2)

    def describe_default_model(self) -> str:
        model = load_model(self.directory / "default.model")
        learner, expected = model.learner, np.array(list(model.validation_scores.values()))
        choice = learner.settings if isinstance(learner, NetworkModel) else f"step {learner.settings.step}"
        return (
            f"{'Network' if isinstance(learner, NetworkModel) else 'KernelBoost'}, {choice}; {format_scores(expected)}"
        )

    def _read_result(self, trained: Usage, predicted: Usage, output_name: str) -> _Result:
        paths = (self.directory / output_name / f"{row.stem}_labels{row.image.suffix}" for row in self._tests)
        return _Result(trained, predicted, list(map(read_labels, paths)))


def compare_on_labels(context: Context, name: str) -> list[ResultRow]:
    trial, dataset = _Trial(context, name), DATASETS[name]
    default, fast, peer = trial.run_engine("default"), trial.run_engine("fast"), trial.run_peer()
    peer_score = f"{PEER_NAME}: {trial.format_metric(peer)}"
    rows = [ResultRow(dataset.metric, trial.format_metric(default), peer_score)]
    if dataset.border:
        ours, theirs = (format_scores(dataset.compute_voc(trial.truths, run.labels)) for run in (default, peer))
        rows.append(ResultRow("VOC", ours, f"{PEER_NAME}: {theirs}"))
    rows.append(ResultRow(f"{dataset.metric}, `--preset fast`", trial.format_metric(fast)))
    rows.append(ResultRow("choice; expected IoU", trial.describe_default_model()))
    for suffix, run in ("", default), (", `--preset fast`", fast):
        rows.append(compare_times(f"`train`{suffix}", run.training.cpu_seconds, peer.training.cpu_seconds, PEER_NAME))
        times = run.prediction.cpu_seconds, peer.prediction.cpu_seconds
        rows.append(compare_times(f"`predict`{suffix}", *times, PEER_NAME))
    ours, theirs = (f"{run.training.peak_gib:.2f} GiB" for run in (default, peer))
    rows.append(ResultRow("peak memory of `train`", ours, f"{PEER_NAME}: {theirs}"))
    return [row._replace(measure=f"{dataset.title}: {row.measure}") for row in rows]


def compare_on_scribbles(context: Context, name: str, inside: bool) -> ResultRow:
    trial = _Trial(context, name, inside)
    ours, theirs = map(trial.format_metric, (trial.run_engine("default"), trial.run_peer()))
    title = f"{trial.dataset.title}: {trial.dataset.metric}, strokes {'inside labels' if inside else 'anywhere'}"
    return ResultRow(title, ours, f"{PEER_NAME}: {theirs}")


def _measure_large_stack(context: Context) -> ResultRow:
    stack = tifffile.imread(context.data_directory / "lucchi" / "test.tif")
    depth = -(-100_000_000 // stack[0].size)
    path = context.work_directory / "large.tif"
    tifffile.imwrite(path, np.pad(stack, ((0, depth - len(stack)), (0, 0), (0, 0)), "reflect"))
    usage = _run_predict(path, context.work_directory / "lucchi/default.model", context.work_directory / "large")
    return ResultRow("100 megapixels: `predict`", f"{usage.cpu_seconds:.3g} s, peak {usage.peak_gib:.2f} GiB")


def _compare_thread_counts(context: Context, name: str) -> list[ResultRow]:
    directory, model = context.data_directory / name, context.work_directory / "threads.model"
    trained = [_run_train(directory / "train.csv", model, threads=n).wall_seconds for n in (2, 1)]
    predicted = [
        _run_predict(directory / "test.csv", model, context.work_directory / f"{name} {n}", n).wall_seconds
        for n in (2, 1)
    ]
    return [
        compare_times(f"{DATASETS[name].title}: `{command}` on two threads", *times, "one thread")
        for command, times in (("train", trained), ("predict", predicted))
    ]


def run_benchmark(context: Context) -> list[ResultRow]:
    rows = read_manifest(context.data_directory / "vnc" / "train.csv", labelled=True)
    for options in _WARM_UP_OPTIONS:
        _run_train(context.write_manifest("warm.csv", rows[:1]), context.work_directory / "warm.model", *options)
    results = [row for name in DATASETS for row in compare_on_labels(context, name)]
    results.append(_measure_large_stack(context))
    if not context.full:
        return [*results, compare_on_scribbles(context, "vnc", False)]
    results += [compare_on_scribbles(context, name, inside) for name in DATASETS for inside in (False, True)]
    return results + [row for name in ("nih3t3", "lucchi") for row in _compare_thread_counts(context, name)]
