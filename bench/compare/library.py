"""Libraries and the learned corrector.

`prepare` and then `segment` run as complete processes, with default settings and no landmarks. Times are CPU
time on one thread, with compiled kernels cached. Dice is given as right ventricle / myocardium / left
ventricle, on ACDC's 40 target frames. The peer is greedy followed by `antsJointFusion`, timed on 4 frames.

"Other scanners" are simulated: the same targets with a random gamma, bias field, noise, blur, rotation and
flip, without subject or phase, and with a spacing that is wrong by up to 20%.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage

from bench import sunnybrook
from bench.harness import PROGRAM, Context, ResultRow, Usage, compare_times, run_process
from bench.pipelines import PeerPipeline, format_dice, run_segment, segment_and_score
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.scans import load_scan
from fusion_engine.jobs.synthetic_data import write_cohort
from tests.support.files import read_table

PEER = "greedy + ANTs"


def run_benchmark(context: Context) -> list[ResultRow]:
    acdc, work_directory = context.data_directory / "acdc", context.work_directory
    atlases, targets, library = acdc / "atlases.csv", acdc / "targets.csv", work_directory / "library"
    peer, _ = PeerPipeline(atlases).evaluate_targets(context.select_targets("acdc/targets.csv", 4))
    prepare_usage = run_prepare(atlases, library)
    usage, dice, summary = segment_and_score(library, targets, work_directory / "acdc")
    means, is_ok = dice.mean(axis=1), np.array([entry["status"] == "ok" for entry in summary])
    predicted = np.array([float(entry["predicted_dice"]) for entry in summary])
    dicom = sunnybrook.extract_cine(context.data_directory, work_directory)
    run_segment(library, dicom, work_directory / "cine")
    cavity = sunnybrook.compute_cavity_dice(dicom, work_directory / "cine/dicom_labels.nii.gz")
    perturbed = segment_and_score(library, simulate_other_scanners(targets, work_directory), work_directory / "other")
    return [
        ResultRow("Dice", format_dice(dice)),
        ResultRow("Lowest mean Dice of a frame marked `ok`", f"{means[is_ok].min():.3f}"),
        ResultRow("Frames marked `suspect`", f"{(~is_ok).sum()} of {len(is_ok)}"),
        ResultRow("Mean absolute error of the predicted Dice", f"{abs(predicted - means).mean():.3f}"),
        ResultRow(
            "Mean absolute error of EDV, ESV and LV mass", _compute_clinical_errors(targets, work_directory / "acdc")
        ),
        ResultRow("Sunnybrook cine: cavity Dice on the contoured images", f"{cavity:.3f}"),
        ResultRow("Other scanners: Dice", format_dice(perturbed.dice)),
        compare_times("Time per frame of the batch", usage.cpu_seconds / len(dice), peer, PEER),
        compare_times("`prepare`: time", prepare_usage.cpu_seconds, 100 * peer, f"{PEER}, 100 frames"),
        ResultRow("`prepare`: peak memory", f"{prepare_usage.peak_gib:.2f} GiB"),
    ]


def run_prepare(atlases: Path, library: Path, *options: object) -> Usage:
    return run_process(PROGRAM, "prepare", "--atlases", atlases, "--out", library, "--threads", 1, *options)


def _compute_clinical_errors(targets: Path, results: Path) -> str:
    """Format the mean absolute errors of EDV, ESV and LV mass."""

    def measure_function(labels: Path, name: str) -> np.ndarray:
        output = results.with_name(name)
        run_process(PROGRAM, "measure", labels, "--cavity", 3, "--myocardium", 2, "--out", output)
        entries = sorted(read_table(output), key=lambda entry: entry["subject"])
        return np.array([[entry[key] for key in ("edv_ml", "esv_ml", "lvm_g")] for entry in entries], float)

    errors = abs(measure_function(results / "summary.csv", "ours.csv") - measure_function(targets, "true.csv"))
    return "{:.1f} mL, {:.1f} mL, {:.1f} g".format(*errors.mean(axis=0))


def simulate_other_scanners(targets: Path, directory: Path) -> Path:
    """Write randomly perturbed copies of `targets` into `directory`, and return their manifest."""
    rng, scans = np.random.default_rng(0), []
    for row in read_manifest(targets, labelled=True):
        scan = load_scan(row, labelled=True)
        voxels = np.maximum(scan.image.voxels / np.percentile(scan.image.voxels, 99), 0)
        voxels = ndimage.gaussian_filter(voxels, rng.uniform(0, 1), axes=(1, 2))
        bias = ndimage.zoom(rng.normal(0, 0.2, (3, 3)), np.divide(voxels.shape[1:], 3), order=2)
        voxels = voxels ** rng.uniform(0.6, 1.5) * np.exp(bias)
        voxels = abs(voxels + rng.normal(0, rng.uniform(0, 0.05), voxels.shape))
        quarter_turns, flips = rng.integers(4), tuple(np.flatnonzero(rng.random(2) < 0.5))
        voxels, labels = (
            np.flip(np.rot90(array, quarter_turns, (1, 2)), flips) for array in (voxels, scan.labels.indices)
        )
        pixel = scan.grid.spacing[1] * rng.uniform(0.8, 1.2)
        grid = Grid.from_spacing(voxels.shape, (scan.grid.spacing[0], pixel, pixel))
        image = Image(voxels.astype(np.float32), grid)
        scans.append(Scan(row.id, (image,), LabelMap(labels, scan.labels.values, grid)))
    return write_cohort(directory / "other_scanners.csv", scans)
