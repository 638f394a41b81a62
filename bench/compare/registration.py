"""Registration against greedy, NiftyReg and elastix.

One atlas is registered to one target, and its warped labels are scored against the target's labels. Times are
CPU time on one thread, with compiled kernels cached.

**Hearts.** The targets are ACDC frames, each paired with atlases of the same phase in list order. Both
programs begin from the same landmark initialisation; the landmarks were computed from the labels, so they are
more accurate than manually placed ones. Dice is given as right ventricle / myocardium / left ventricle.
greedy registers a 120-pixel square of each slice (`-m NCC 4x4 -n 30x20x5 -s 3vox 1vox`), and only that call
is timed. Our time covers all of registration, including resampling and intensity matching.

**Volumes.** Each program computes its own initial affine transform, which counts towards its time. Ours is
computed once for all atlases, and its time is divided among them. The brain is registered only with
`--full`. NiftyReg and elastix are slower than greedy, so they run on fewer pairs, which have their own rows.
Every peer's displacement field is applied with our label interpolation, which is not timed.

| Peer | Affine stage | Deformable stage | Timed |
| --- | --- | --- | --- |
| greedy | `-m NCC 2x2x2 -n 100x50x0` | `-m NCC 2x2x2 -n 100x50x10` | The calls, in memory |
| NiftyReg | `reg_aladin -speeeeed -noSym -lp 2` | `reg_f3d -lp 2`: two of three levels | Two processes, on files |
| elastix | The default `affine` map | The default `bspline` map, without its bending penalty | The call, in memory |

elastix takes 250 iterations, the low value that its documentation suggests for speed, at each of three resolutions,
with the faster `DisplacementDistribution` estimate of the step size and without a result image.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.harness import Context, ResultRow, compare_times, measure_cpu_time
from bench.peers import elastix, greedy, niftyreg
from bench.peers.warping import WarpedStack, warp_volumes
from fusion_engine.core.images import Scan
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.io.atlases import load_atlases
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.scans import load_scan
from fusion_engine.registration.pipeline import WarpedAtlases, locate_target, prepare_atlases, register_atlases
from fusion_engine.registration.settings import METHODS, RegistrationSettings
from fusion_engine.runtime.pool import use_thread_budget


class Dataset(NamedTuple):
    name: str
    atlases: str
    targets: str
    target_count: int
    atlases_per_target: int
    peers: tuple[str, ...] = ("greedy",)


_VOLUME_PEERS = {"greedy": greedy.register_pair, "NiftyReg": niftyreg.register_pair, "elastix": elastix.register_pair}
_HEARTS = Dataset("Hearts", "acdc/atlases_with_landmarks.csv", "acdc/targets_with_landmarks.csv", 14, 3)
_HIPPOCAMPI = Dataset("Hippocampi", "hippocampus/atlases_20.csv", "hippocampus/targets.csv", 5, 3)
_HIPPOCAMPI_ALL_PEERS = _HIPPOCAMPI._replace(atlases_per_target=1, peers=tuple(_VOLUME_PEERS))
_BRAIN = Dataset("Brain", "brain/atlases.csv", "brain/targets.csv", 1, 1, tuple(_VOLUME_PEERS))


def run_benchmark(context: Context) -> list[ResultRow]:
    datasets = [_HEARTS, _HIPPOCAMPI, _HIPPOCAMPI_ALL_PEERS, *[_BRAIN] * context.full]
    with use_thread_budget(1):
        return [result for dataset in datasets for result in _build_rows(dataset, *_register_pairs(context, dataset))]


def _register_pairs(context: Context, dataset: Dataset) -> tuple[dict[str, list], dict[str, list]]:
    """Return each pair's CPU seconds and per-label Dice, keyed by method or peer."""
    rows = read_manifest(context.data_directory / dataset.atlases, labelled=True)
    atlases = [reorient_scan(scan) for scan in load_atlases(rows)]
    atlas_set = prepare_atlases(atlases)
    times, scores = defaultdict(list), defaultdict(list)
    for row in context.select_targets(dataset.targets, dataset.target_count):
        target = reorient_scan(load_scan(row, labelled=True))
        usable = [index for index, atlas in enumerate(atlases) if atlas.phase == target.phase]
        initialization_seconds, initialization = measure_cpu_time(
            partial(locate_target, [target], atlas_set, usable), repeats=2
        )
        seconds_per_atlas = 0 if dataset is _HEARTS else initialization_seconds / len(usable)
        for _ in range(dataset.atlases_per_target):
            position = len(times["greedy"]) % len(usable)
            index, transforms = usable[position], initialization.transforms[[position]]
            if dataset is _HEARTS:
                peers = {"greedy": greedy.warp_heart(target, [atlases[index]], transforms)}
            else:
                peers = {name: warp_volumes(_VOLUME_PEERS[name], target, [atlases[index]]) for name in dataset.peers}
            for name, peer in peers.items():
                times[name].append(peer.cpu_seconds)
                scores[name].append(_compute_dice(target, atlases[index], peer))
            for method in METHODS:
                settings = RegistrationSettings(method)
                call = partial(register_atlases, target, atlas_set, [index], transforms, settings)
                seconds, warped = measure_cpu_time(call, repeats=1 if times[method] or method == "sitk" else 2)
                times[method].append(seconds + seconds_per_atlas)
                scores[method].append(_compute_dice(target, atlases[index], warped))
    return times, scores


def _compute_dice(target: Scan, atlas: Scan, warped: WarpedAtlases | WarpedStack) -> np.ndarray:
    """Return the Dice of each foreground label of `target`."""
    values = np.union1d(atlas.labels.values, target.labels.values)
    truth = target.labels.remap_indices(values).indices
    predicted = np.zeros_like(truth)
    predicted[warped.box] = np.searchsorted(values, atlas.labels.values)[warped.labels[0]]
    return compute_label_dice(predicted, truth, len(values))[np.searchsorted(values, target.labels.values[1:])]


def _build_rows(dataset: Dataset, times: dict[str, list], scores: dict[str, list]) -> list[ResultRow]:
    def format_dice(method: str) -> str:
        means = np.mean(scores[method], axis=0) if dataset is _HEARTS else [np.mean(scores[method])]
        return " / ".join(f"{mean:.3f}" for mean in means)

    name = f"{dataset.name}, {len(times['greedy'])} pairs"
    results = [ResultRow(f"{name}: Dice of `affine`", format_dice("affine"))]
    peer_dice = "; ".join(f"{peer}: {format_dice(peer)}" for peer in dataset.peers)
    for method in ("dense", "ffd", "sitk"):
        results.append(ResultRow(f"{name}: Dice of `{method}`", format_dice(method), peer_dice))
        results += [
            compare_times(f"{name}: `{method}`, time per pair", np.mean(times[method]), np.mean(times[peer]), peer)
            for peer in dataset.peers
        ]
    return results
