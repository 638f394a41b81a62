"""Separate and measure objects with scikit-image. As a program: RADIUS OUT IMAGE MASK [IMAGE MASK …].

RADIUS, in pixels, is that of a typical object. It sets the smoothing, the distance of the markers and the minimum size.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.measure import regionprops_table
from skimage.segmentation import watershed

_PROPERTIES = (
    *("label", "area", "centroid", "equivalent_diameter_area"),
    *("axis_major_length", "axis_minor_length", "eccentricity", "intensity_mean"),
)


def find_objects(mask: np.ndarray, image: np.ndarray, radius: float) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the instance ids of the 2D `mask`, and a table of their properties."""
    distances = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), radius / 12)
    peaks = peak_local_max(distances, round(0.6 * radius), labels=ndimage.label(mask)[0], exclude_border=False)
    markers = np.zeros(mask.shape, np.int32)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    ids = watershed(-distances, markers, mask=mask)
    ids[np.bincount(ids.ravel())[ids] < 0.1 * np.pi * radius**2] = 0
    return ids, regionprops_table(ids, image, _PROPERTIES)


def main(radius: str, out: str, *paths: str) -> None:
    Path(out).mkdir(exist_ok=True)
    with Path(out, "objects.csv").open("w", newline="") as file:
        for image, mask in zip(paths[::2], paths[1::2]):
            pixels = np.asarray(Image.open(image).convert("F"))
            ids, table = find_objects(np.asarray(Image.open(mask)) > 0, pixels, float(radius))
            Image.fromarray(ids.astype(np.uint16)).save(
                Path(out, f"{Path(image).stem}_instances.png"), compress_level=1
            )
            csv.writer(file).writerows(zip(*table.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
