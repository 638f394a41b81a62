"""The prostate and the head and neck, from files to labels.

`segment` labels the 6 targets of each set from a manifest of its 10 atlases, with default settings. Our time is the
CPU time of the complete process on one thread, divided by the number of targets. It includes the leave-one-out
that [chooses the settings](../methods/registration.md#settings-that-the-atlases-choose), which is done once per run.

The peer is greedy (`-m NCC 2x2x2`, an affine and a deformable stage in 3D) followed by `antsJointFusion` with its
defaults. Only those two programs are timed, on the first target of each set (all with `--full`).

The rows of single pairs register the first atlas to the first target. The transform's row compares the labels that
`register` warps with those of `sitk.Resample(labels, target, transform, interpolator)`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from bench.harness import PROGRAM, Context, ResultRow, compare_times, run_process
from bench.pipelines import PeerPipeline, format_dice, score_label_map, segment_and_score
from fusion_engine.core.images import LabelMap
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_labels
from fusion_engine.io.scans import load_scan
from tests.support.files import read_table

PEER = "greedy + ANTs"
_INTERPOLATORS = {"sitkLabelLinear": sitk.sitkLabelLinear, "sitkNearestNeighbor": sitk.sitkNearestNeighbor}


def run_benchmark(context: Context) -> list[ResultRow]:
    return [row for name in ("prostate", "head_neck") for row in (*_segment(context, name), *_register(context, name))]


def _segment(context: Context, name: str) -> list[ResultRow]:
    atlases, targets = (context.data_directory / name / file for file in ("atlases.csv", "targets.csv"))
    usage, dice, _ = segment_and_score(atlases, targets, context.work_directory / name)
    peer, peer_seconds, peer_dice = PeerPipeline(atlases), [], []
    for row in context.select_targets(f"{name}/targets.csv", 1):
        target = reorient_scan(load_scan(row, labelled=True))
        seconds, labels = peer.segment_volume(replace(target, labels=None))
        peer_seconds.append(seconds)
        peer_dice.append(score_label_map(target.labels, labels, labels.values))
    return [
        ResultRow(f"`{name}`: Dice", format_dice(dice)),
        ResultRow(f"`{name}`: Dice on the peer's targets", *map(format_dice, (dice[: len(peer_dice)], peer_dice))),
        compare_times(f"`{name}`: time per target", usage.cpu_seconds / len(dice), np.mean(peer_seconds), PEER),
        ResultRow(f"`{name}`: peak memory", f"{usage.peak_gib:.2f} GiB"),
    ]


def _register(context: Context, name: str) -> list[ResultRow]:
    paths = (context.data_directory / name / file for file in ("atlases.csv", "targets.csv"))
    atlas, target = (read_manifest(path, labelled=True)[0] for path in paths)
    manifest, truth, results = context.write_manifest(f"{name}.csv", [atlas]), read_labels(target.labels), []
    targets = context.write_manifest(f"{name}_target.csv", [target])
    for method in ("sitk", "dense"):
        output = context.work_directory / f"{name}_{method}"
        arguments = "--atlases", manifest, "--targets", targets, "--out", output, "--registration", method
        usage = run_process(PROGRAM, "register", *arguments, "--threads", 1)
        [cells] = read_table(output / target.stem / "atlases.csv")
        warped = read_labels(output / target.stem / cells["labels"])
        dice = np.nanmean(score_label_map(truth, warped, truth.values))
        results.append(
            ResultRow(f"`{name}`, one pair, `{method}`: Dice; time", f"{dice:.3f}; {usage.cpu_seconds:.1f} s")
        )
    return results + _compare_transform(name, atlas, target, output / target.stem / cells["transform"], warped)


def _compare_transform(name: str, atlas: Row, target: Row, path: Path, warped: LabelMap) -> list[ResultRow]:
    arguments, results = (sitk.ReadImage(atlas.labels), sitk.ReadImage(target.image), sitk.ReadTransform(path)), []
    for interpolator, code in _INTERPOLATORS.items():
        resampled = LabelMap.from_values(sitk.GetArrayFromImage(sitk.Resample(*arguments, code)), warped.grid)
        dice = np.nanmean(score_label_map(warped, resampled, warped.values))
        results.append(ResultRow(f"`{name}`: the transform with `{interpolator}`, Dice to our warp", f"{dice:.3f}"))
    return results
