"""The size, position, shape and intensity of objects, accumulated one slice at a time."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from fusion_engine.analysis.size_units import SizeUnit
from fusion_engine.core.images import Image
from fusion_engine.core.run_length import find_runs

_AXIS_PAIRS = list(combinations_with_replacement(range(3), 2))
_BAND_PIXELS = 2**22  # of the rows that are measured at once; bounds memory


class ObjectProperties:
    """The sums over the voxels of `count` objects in a frame of `shape`, whose ids start at `first_id`."""

    def __init__(self, first_id: int, count: int, shape: tuple[int, int, int], channel_count: int) -> None:
        self._first_id, self._shape = first_id, shape
        self._sizes, self._touches_border = np.zeros(count, np.int64), np.zeros(count, bool)
        self._sums, self._products = np.zeros((3, count)), np.zeros((len(_AXIS_PAIRS), count))
        self._intensities, self._invalid_counts = np.zeros((2, channel_count, count))

    def add_slice(self, z: int, ids: np.ndarray, channels: Sequence[Image]) -> None:
        """Add the (y, x) `ids` of slice `z`, and its single-slice `channels`."""
        band_height = max(1, _BAND_PIXELS // ids.shape[1])
        for top in range(0, len(ids), band_height):
            rows = slice(top, top + band_height)
            flat = ids[rows].ravel()
            all_starts, all_lengths = find_runs(flat, break_every=ids.shape[1])
            runs = np.flatnonzero(flat[all_starts])
            starts, lengths = all_starts[runs], all_lengths[runs]
            objects, (y, x) = flat[starts].astype(np.intp) - self._first_id, np.divmod(starts, ids.shape[1])
            self._add_runs(objects, np.stack([np.full_like(y, z), y + top, x]), lengths)
            for index, image in enumerate(channels):
                values = image.voxels[0, rows].ravel()
                if image.valid is not None:
                    invalid = ~image.valid[0, rows].ravel()
                    values = np.where(invalid, 0, values)
                    np.add.at(self._invalid_counts[index], objects, _sum_runs(invalid, all_starts)[runs])
                np.add.at(self._intensities[index], objects, _sum_runs(values, all_starts)[runs])

    def _add_runs(self, objects: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Add runs along x, which begin at the (axis, run) indices `starts`."""
        centers, ends = starts.astype(float), starts.copy()
        centers[2] += (lengths - 1) / 2
        ends[2] += lengths - 1
        np.add.at(self._sizes, objects, lengths)
        for axis, size in enumerate(self._shape):
            np.add.at(self._sums[axis], objects, lengths * centers[axis])
            if size > 1:
                self._touches_border[objects[(starts[axis] == 0) | (ends[axis] == size - 1)]] = True
        for products, (first, second) in zip(self._products, _AXIS_PAIRS):
            variance = (lengths**2 - 1) / 12 if first == 2 else 0
            np.add.at(products, objects, lengths * (centers[first] * centers[second] + variance))

    def to_columns(self, unit: SizeUnit, channel_names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the columns of objects.csv, from `voxels` on. docs/guides/objects.md defines them."""
        axes, spacing, is_3d = list(unit.axes), np.array(unit.spacing), len(unit.axes) == 3
        centroids, sizes = self._sums / self._sizes, self._sizes * unit.voxel_size
        covariances = np.empty((len(sizes), 3, 3))
        for products, (first, second) in zip(self._products, _AXIS_PAIRS):
            covariance = products / self._sizes - centroids[first] * centroids[second]
            covariances[:, first, second] = covariances[:, second, first] = covariance
        variances = np.linalg.eigvalsh(covariances[:, axes][:, :, axes] * np.outer(spacing, spacing)).clip(0)
        lengths = np.sqrt((20 if is_3d else 16) * variances)  # the axes of the ellipsoid with the same moments
        with np.errstate(invalid="ignore"):
            eccentricities = np.nan_to_num(np.sqrt(1 - variances[:, 0] / variances[:, -1]))
            intensities = self._intensities / (self._sizes - self._invalid_counts)
        return {
            "voxels": self._sizes,
            unit.size_column: sizes,
            **{f"centroid_{'zyx'[a]}_{unit.suffix}": centroids[a] * step for a, step in zip(axes[::-1], spacing[::-1])},
            f"diameter_{unit.suffix}": np.cbrt(6 * sizes / np.pi) if is_3d else np.sqrt(4 * sizes / np.pi),
            f"major_axis_{unit.suffix}": lengths[:, -1],
            f"minor_axis_{unit.suffix}": lengths[:, 0],
            "eccentricity": eccentricities,
            "touches_border": self._touches_border.astype(int),
            **{f"mean_intensity{'_' * bool(name)}{name}": means for name, means in zip(channel_names, intensities)},
        }


def _sum_runs(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, starts, dtype=float)
