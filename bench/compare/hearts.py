"""Hearts, from files to labels.

`segment` labels ACDC's 40 target frames from a manifest of its 100 atlas frames. Times are the CPU time of
complete processes on one thread, with compiled kernels cached. Dice is given as right ventricle / myocardium
/ left ventricle. The landmarks were computed from the labels, so they are more accurate than manually placed
ones.

The peer is greedy followed by `antsJointFusion`, with our landmark initialisation and atlas selection. Only
those two programs are timed, on 4 frames (all 40 with `--full`). The cine is Sunnybrook's SCD0000301: 20
frames, as DICOM, without landmarks.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench import sunnybrook
from bench.harness import COLUMNS, Context, ResultRow, compare_times, format_table
from bench.pipelines import PeerPipeline, format_dice, run_segment, score_label_map, segment_and_score
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.io.atlases import load_atlases
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.scans import load_frames, load_scan
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.multiatlas.cine import propagate_segmentation
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.registration.settings import RegistrationSettings

PEER = "greedy + ANTs"


def run_benchmark(context: Context) -> str:
    acdc, work_directory = context.data_directory / "acdc", context.work_directory
    with_landmarks = acdc / "atlases_with_landmarks.csv", acdc / "targets_with_landmarks.csv"
    without_landmarks = acdc / "atlases.csv", acdc / "targets.csv"
    rows = context.select_targets("acdc/targets_with_landmarks.csv", 4)
    for method in ("pbaf", "jlf"):  # compiles the kernels
        run_segment(without_landmarks[0], rows[0].image, work_directory / f"warm_{method}", "--method", method)
    peer_seconds, peer_dice = PeerPipeline(with_landmarks[0]).evaluate_targets(rows)

    results = []
    for name, manifests, options in (
        ("`pbaf`, landmarks", with_landmarks, ("--method", "pbaf")),
        ("`pbaf`, automatic initialisation", without_landmarks, ("--method", "pbaf")),
        ("Default, automatic initialisation", without_landmarks, ()),
    ):
        usage, dice, summary = segment_and_score(*manifests, work_directory / str(len(results)), *options)
        results += [
            ResultRow(f"{name}: Dice", format_dice(dice)),
            ResultRow(f"{name}: lowest mean Dice of a frame", f"{dice.mean(axis=1).min():.3f}"),
            compare_times(f"{name}: time per frame", usage.cpu_seconds / len(dice), peer_seconds, PEER),
            ResultRow(f"{name}: peak memory", f"{usage.peak_gib:.2f} GiB"),
        ]
    shared_dice = dice[[entry["id"] in {row.id for row in rows} for entry in summary]]
    shared_targets = context.write_manifest("shared.csv", rows)
    landmark_dice = segment_and_score(with_landmarks[0], shared_targets, work_directory / "shared").dice
    results += [
        ResultRow(f"Default: Dice on the peer's {len(rows)} frames", format_dice(shared_dice), format_dice(peer_dice)),
        ResultRow("The same, from the peer's landmarks", format_dice(landmark_dice), format_dice(peer_dice)),
        *_score_methods(*with_landmarks),
        *_measure_cine(context),
        *_score_propagation(context),
    ]
    return (
        f"**On the {len(rows)} frames that both segment, our default scores a mean Dice of "
        f"{np.nanmean(shared_dice):.3f} against the peer's {np.nanmean(peer_dice):.3f}.** "
        f"Its {np.nanmean(dice):.3f} is over all {len(dice)} frames.\n\n{format_table(COLUMNS, results)}"
    )


def _score_methods(atlases: Path, targets: Path) -> list[ResultRow]:
    segmenter, scores = AtlasSource.from_path(atlases).load_library().segmenter, defaultdict(list)
    for row in read_manifest(targets, labelled=True):
        truth = load_scan(row, labelled=True)
        target = replace(truth, labels=None)
        registered = segmenter.register_atlases(target, segmenter.align_target([target]), RegistrationSettings())
        for method in ("mv", "pb", "svmaf", "jlf"):
            labels = registered.fuse_labels(FusionSettings(method)).get_labels()
            scores[method].append(score_label_map(truth.labels, labels, labels.values))
    return [ResultRow(f"`{name}`, landmarks: Dice", format_dice(np.array(values))) for name, values in scores.items()]


def _measure_cine(context: Context) -> list[ResultRow]:
    atlases, dicom = (
        context.data_directory / "acdc/atlases.csv",
        sunnybrook.extract_cine(context.data_directory, context.work_directory),
    )
    frames = load_frames(read_manifest(dicom)[0])
    seconds, _ = PeerPipeline(atlases).segment_heart(reorient_scan(replace(frames[-1], phase="ED")))
    results = []
    for mode in ("direct", "propagate"):
        usage = run_segment(atlases, dicom, context.work_directory / mode, "--cine", mode)
        dice = sunnybrook.compute_cavity_dice(dicom, context.work_directory / mode / "dicom_labels.nii.gz")
        results += [
            ResultRow(f"Cine, `{mode}`: cavity Dice on the contoured images", f"{dice:.3f}"),
            compare_times(f"Cine, `{mode}`: time", usage.cpu_seconds, seconds * len(frames), f"{PEER}, 1 frame × 20"),
            ResultRow(f"Cine, `{mode}`: peak memory", f"{usage.peak_gib:.2f} GiB"),
        ]
    return results


def _score_propagation(context: Context) -> list[ResultRow]:
    """Compare direct and propagated labels on held-out atlases' ES frames; this justifies the default `direct`."""
    atlases = load_atlases(read_manifest(context.data_directory / "acdc/atlases.csv", labelled=True))
    library, scores = Library(Segmenter(atlases)), []
    for ed, es in list(zip(atlases[::2], atlases[1::2]))[:: 1 if context.full else 7]:
        alignment = library.segmenter.align_target([ed, es])
        results = (
            library.segment_frame(es, alignment),
            propagate_segmentation(library.segment_frame(ed, alignment), ed, es),
        )
        scores.append([score_label_map(es.labels, result.get_labels(), es.labels.values) for result in results])
    direct, propagated = np.swapaxes(scores, 0, 1)
    name = f"ES frames of {len(scores)} atlas subjects"
    return [
        ResultRow(f"{name}, segmented directly: Dice", format_dice(direct)),
        ResultRow(f"{name}, propagated from ED: Dice", format_dice(propagated)),
    ]
