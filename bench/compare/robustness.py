"""Other voxel sizes, contrasts and organ sizes.

Each row is the mean Dice of `fe.Library.from_manifest(...).segment`, with default settings, on a few evenly spaced
targets (all with `--full`).

- **Voxel size.** Atlases and targets are resampled to either side of a ratio of 2.5 between slice spacing and pixel
  size, at which release 0.1.0 switched between slice-wise and 3D work.
- **Contrast.** Only the target is changed. With its intensities scaled to $u \\in [0, 1]$, *inverted* is $1 - u$, and
  *remapped* is the piecewise-linear map of 0, 0.15, 0.4, 0.7 and 1 to 0.1, 0.9, 0.5, 0.2 and 0.7.
- **Organ size.** Prostate 0004, of 160 mL, is the largest atlas. It is segmented from the other nine.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import SimpleITK as sitk

import fusion_engine as fe
from bench.harness import Context, format_table
from fusion_engine.io.manifest import Row, read_manifest

type Pair = tuple[sitk.Image, sitk.Image]  # an image and its labels

_SPACINGS = {"prostate": [(1.19, 1.19, 3.0), (1.21, 1.21, 3.0)], "head_neck": [(2.0, 2.0, 5.0), (2.05, 2.05, 5.0)]}
_RESAMPLED_TARGETS = {"prostate": 6, "head_neck": 3}
_CONTRAST_TARGETS = {"acdc": 4, "hippocampus": 3, "prostate": 3, "head_neck": 1}
_CONTRASTS: dict[str, Callable[[np.ndarray], np.ndarray] | None] = {
    "Original": None,
    "Inverted": lambda unit: 1 - unit,
    "Remapped": partial(np.interp, xp=[0, 0.15, 0.4, 0.7, 1], fp=[0.1, 0.9, 0.5, 0.2, 0.7]),
}


def run_benchmark(context: Context) -> str:
    libraries = {
        name: fe.Library.from_manifest(context.data_directory / name / "atlases.csv") for name in _CONTRAST_TARGETS
    }
    tables = [
        format_table(["Set", "Targets", "Voxel size, mm", "Dice"], _list_resampled_rows(context)),
        format_table(["Set", "Targets", *_CONTRASTS], [_score_contrasts(context, *item) for item in libraries.items()]),
    ]
    [row] = [row for row in read_manifest(context.data_directory / "prostate/atlases.csv") if row.id == "0004"]
    image, truth = _read_pair(row)
    labels = libraries["prostate"].segment(image).labels  # a target that is an atlas is left out
    volume = np.count_nonzero(sitk.GetArrayViewFromImage(labels)) * np.prod(image.GetSpacing()) / 1000
    return "\n\n".join(
        [*tables, f"Prostate 0004 measures {volume:.0f} mL, with a Dice of {_score(labels, truth):.3f}."]
    )


def _list_resampled_rows(context: Context) -> list[list[str]]:
    results = []
    for name, spacings in _SPACINGS.items():
        atlases = read_manifest(context.data_directory / name / "atlases.csv")
        targets = context.select_targets(f"{name}/targets.csv", _RESAMPLED_TARGETS[name])
        for spacing in spacings:
            images, labels = zip(*(_resample_pair(row, spacing) for row in atlases))
            library = fe.Library.from_images(images, labels)
            pairs = (_resample_pair(row, spacing) for row in targets)
            dice = np.mean([_score(library.segment(image).labels, truth) for image, truth in pairs])
            results.append([f"`{name}`", str(len(targets)), "×".join(map(str, spacing)), f"{dice:.3f}"])
    return results


def _score_contrasts(context: Context, name: str, library: fe.Library) -> list[str]:
    rows, scores = context.select_targets(f"{name}/targets.csv", _CONTRAST_TARGETS[name]), []
    for row in rows:
        image, truth = _read_pair(row)
        images = [_remap_image(image, function) if function else image for function in _CONTRASTS.values()]
        scores.append([_score(library.segment(target, phase=row.phase).labels, truth) for target in images])
    return [f"`{name}`", str(len(rows)), *(f"{dice:.3f}" for dice in np.mean(scores, axis=0))]


def _read_pair(row: Row) -> Pair:
    return sitk.ReadImage(row.image, sitk.sitkFloat32), sitk.ReadImage(row.labels, sitk.sitkUInt8)


def _resample_pair(row: Row, spacing: tuple[float, ...]) -> Pair:
    image, labels = _read_pair(row)
    size = ((np.array(image.GetSize()) - 1) * image.GetSpacing() / spacing + 1).astype(int).tolist()
    geometry = image.GetOrigin(), spacing, image.GetDirection()
    return (
        sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *geometry),
        sitk.Resample(labels, size, sitk.Transform(), sitk.sitkNearestNeighbor, *geometry),
    )


def _remap_image(image: sitk.Image, function: Callable[[np.ndarray], np.ndarray]) -> sitk.Image:
    voxels = sitk.GetArrayFromImage(image)
    low, high = np.percentile(voxels, (0.5, 99.8))
    result = sitk.GetImageFromArray(1000 * function((voxels - low) / (high - low)).astype(np.float32))
    result.CopyInformation(image)
    return result


def _score(labels: sitk.Image, truth: sitk.Image) -> float:
    """Return the mean Dice over the labels of `truth`."""
    predicted, expected = map(sitk.GetArrayFromImage, (labels, truth))
    masks = [(predicted == value, expected == value) for value in np.unique(expected)[1:]]
    return float(np.mean([2 * np.sum(first & second) / (first.sum() + second.sum()) for first, second in masks]))
