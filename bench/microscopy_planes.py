"""The microscopy data sets as 2D arrays, and the score of a prediction of one."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_labels, read_volume

TITLES = {
    "nih3t3": "NIH-3T3 nuclei",
    "u2os": "U2OS nuclei",
    "monuseg": "MoNuSeg nuclei, H&E",
    "sandstone": "Sandstone, micro-CT",
    "vnc": "VNC, EM",
    "lucchi": "CA1 mitochondria, EM",
}
CROP_SIDE = 512

_SLICE_INTERVAL = 6  # adjacent slices of a stack are nearly equal
_MIN_LABEL_PIXELS = 1000  # of each label in a crop, to draw strokes in


class Plane(NamedTuple):
    """A (channel, y, x) image and its (y, x) label values."""

    image: np.ndarray
    labels: np.ndarray

    def crop(self, top: int, left: int, side: int) -> "Plane":
        return Plane(*(array[..., top : top + side, left : left + side] for array in self))

    def compute_mean_jaccard(self, predicted: np.ndarray) -> float:
        """Return the mean IoU of the nonzero labels of the truth; 0 if it has none."""
        pairs = [(predicted == value, self.labels == value) for value in np.setdiff1d(self.labels, [0])]
        return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs] or 0))


def read_planes(data_directory: Path, name: str, split: str) -> list[Plane]:
    """Read the images of the manifest `split` ("train" or "test"), with instance ids as label 1."""
    has_instances, planes = name == "u2os", []
    for row in read_manifest(data_directory / name / f"{split}{'_instances' * has_instances}.csv", labelled=True):
        image, labels = read_volume(row.image).values[0], read_labels(row.labels).to_values()
        image = image[:1] if (image == image[:1]).all() else image
        labels = (labels > 0 if has_instances or labels.max() == 255 else labels).astype(np.uint8)
        planes += [Plane(image[:, z], labels[z]) for z in range(0, len(labels), _SLICE_INTERVAL)]
    return planes


def sample_crop(planes: list[Plane], first: int, rng: np.random.Generator) -> Plane:
    """Return a random crop that holds every label, from `planes[first]` or, failing that, from a later plane."""
    values = np.unique(np.concatenate([plane.labels[::8, ::8].ravel() for plane in planes]))
    for attempt in range(1000):
        plane = planes[(first + attempt // 20) % len(planes)]
        crop = plane.crop(*(int(rng.integers(size - CROP_SIDE + 1)) for size in plane.labels.shape), CROP_SIDE)
        if min(np.count_nonzero(crop.labels == value) for value in values) >= _MIN_LABEL_PIXELS:
            return crop
    raise ValueError(f"no crop has {_MIN_LABEL_PIXELS} pixels of each of the labels {values.tolist()}")
