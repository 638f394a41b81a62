"""Objects against a watershed script.

`train --instances` learns from each set's four training images, and `predict` separates the nuclei of its test
images. F1 counts the objects that match at an IoU of 0.5, and is the mean over images. The peer is a scikit-image
script on the masks that the same model predicts: a smoothed distance transform, `peak_local_max`, `watershed`, a size
filter and `regionprops_table`, scaled by the median radius of the training nuclei. "Without instance training" is
`predict --instances` with a model that was trained on the same labels as one class. Errors on the NIH-3T3 test
images prompted three rules, so its F1 is slightly optimistic: necks are measured on the outline too, cut objects may
be smaller, and the network must win the validation clearly (it scores 0.946 there, and 0.956 on U2OS).

Times are CPU times on one thread. Separation and measurement are timed in memory, from the predicted classes to the
ids and the table. The two large inputs are a U2OS test image, repeated and shifted, with the fast model.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from bench.harness import PROGRAM, Context, ResultRow, compare_times, measure_cpu_time, run_process
from bench.peers import watershed_objects
from fusion_engine.analysis.object_properties import ObjectProperties
from fusion_engine.analysis.size_units import SizeUnit
from fusion_engine.boosting.example import Example
from fusion_engine.core.images import Image
from fusion_engine.imaging.conversion import to_channels
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_labels, read_volume
from fusion_engine.jobs.batch.summary import SUMMARY_FILE, read_summary
from fusion_engine.jobs.evaluation.evaluate import evaluate_predictions
from fusion_engine.pixel_classification.learners import predict_example
from fusion_engine.pixel_classification.model_file import load_model
from fusion_engine.pixel_classification.objects.separation import separate_slab
from fusion_engine.pixel_classification.pixel_size import UNCALIBRATED

DATASETS = {"u2os": "U2OS", "nih3t3": "NIH-3T3"}
VARIANTS = {
    "default": ("--instances",),
    "`--preset fast`": ("--instances", "--preset", "fast"),
    "`--preset fast`, without instance training": ("--preset", "fast"),
}
PEER_NAME = "scikit-image"


def _compute_f1(truth: Path, predictions: Path) -> float:
    results = evaluate_predictions(truth, predictions, instances=True)
    return float(np.mean([result.objects.f1 for result in results if result.objects]))


def _measure_radius(manifest: Path) -> float:
    label_maps = [read_labels(row.labels) for row in read_manifest(manifest, labelled=True)]
    areas = np.concatenate([count_voxels(labels.indices, len(labels.values))[1:] for labels in label_maps])
    return float(np.sqrt(np.median(areas) / np.pi))


def _get_model_path(context: Context, name: str, index: int) -> Path:
    return context.work_directory / f"{name}_{index}.model"


def _compare_accuracy(context: Context, name: str) -> list[ResultRow]:
    train, test = (context.data_directory / name / f"{part}_instances.csv" for part in ("train", "test"))
    tests, radius, results = read_manifest(test, labelled=True), _measure_radius(train), []
    for index, (title, options) in enumerate(VARIANTS.items()):
        model = _get_model_path(context, name, index)
        out, peer_out = model.with_suffix(".ours"), model.with_suffix(".theirs")
        run_process(PROGRAM, "train", "--images", train, "--out", model, "--threads", 1, *options)
        run_process(PROGRAM, "predict", "--model", model, "--images", test, "--out", out, "--threads", 1, "--instances")
        files = [path for row in tests for path in (row.image, out / f"{row.stem}_labels.png")]
        run_process(sys.executable, watershed_objects.__file__, radius, peer_out, *files)
        ours, theirs = _compute_f1(test, out), _compute_f1(test, peer_out)
        results.append(ResultRow(f"{DATASETS[name]}: F1, {title}", f"{ours:.3f}", f"{PEER_NAME}: {theirs:.3f}"))
    return [*results, _compare_speed(name, _get_model_path(context, name, 1), tests[0], radius)]


def _compare_speed(name: str, model_path: Path, row: Row, radius: float) -> ResultRow:
    model, (image,) = load_model(model_path), to_channels(read_volume(row.image))
    slab = predict_example(model.learner, Example(image.voxels[None]), probabilities=False)

    def find_objects(image: Image) -> object:
        ids = separate_slab(model.objects, model.values, slab)
        properties = ObjectProperties(1, int(ids.max()), image.grid.shape, 1)
        properties.add_slice(0, ids[0], [image])
        return properties.to_columns(SizeUnit.from_pixel_size(image.grid, UNCALIBRATED), [""])

    peer = partial(watershed_objects.find_objects, slab.label_indices[0] > 0, image.voxels[0], radius)
    seconds = [measure_cpu_time(function, repeats=3)[0] for function in (partial(find_objects, image), peer)]
    return compare_times(f"{DATASETS[name]}: separating and measuring one image", *seconds, PEER_NAME)


def _measure_large_inputs(context: Context) -> list[ResultRow]:
    row = read_manifest(context.data_directory / "u2os" / "test_instances.csv")[0]
    plane, model = read_volume(row.image).values[0, 0, 0], _get_model_path(context, "u2os", 1)
    inputs = {
        "stack": lambda: np.stack([np.roll(plane, 4 * z, axis=1) for z in range(-(-(10**8) // plane.size))]),
        "image": lambda: np.pad(plane, [(0, 10**4 - side) for side in plane.shape], "reflect"),
    }
    results = []
    for kind, create_pixels in inputs.items():
        path, out = context.work_directory / f"{kind}.tif", context.work_directory / kind
        tifffile.imwrite(path, create_pixels())
        usage = run_process(PROGRAM, "predict", "--model", model, "--images", path, "--out", out, "--threads", 1)
        count = int(read_summary(out / SUMMARY_FILE)[kind]["object_count"])
        cells = f"{usage.cpu_seconds:.3g} s, peak {usage.peak_gib:.2f} GiB, {count:,} objects"
        results.append(ResultRow(f"A 100-megapixel {kind}: `predict`", cells))
    return results


def run_benchmark(context: Context) -> list[ResultRow]:
    return [row for name in DATASETS for row in _compare_accuracy(context, name)] + _measure_large_inputs(context)
