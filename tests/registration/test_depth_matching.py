import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.imaging.smoothing import smooth_gaussian
from tests.registration.test_pipeline import register_centered

GRID = Grid.from_spacing((22, 48, 48), (3, 1, 1))
TEXTURE = smooth_gaussian(np.random.default_rng(0).normal(size=(60, 48, 48)), (2.5, 2, 2))


def make_organ(first_slice, last_slice, seed):
    """Return a cylinder from `first_slice` to `last_slice`, in a texture that is stretched with it."""
    depths = (np.arange(22) - first_slice) / (last_slice - first_slice)
    labels = (np.hypot(*(np.indices((48, 48)) - 24)) < 13) & (np.abs(depths - 0.5) <= 0.5)[:, None, None]
    voxels = TEXTURE[np.rint(20 + 20 * depths).astype(int).clip(0, 59)] / TEXTURE.std() + labels
    voxels += np.random.default_rng(seed).normal(0, 0.2, GRID.shape)
    return Scan(str(seed), (Image(voxels.astype(np.float32), GRID),), LabelMap.from_values(labels.view(np.uint8), GRID))


def test_depth_matching_finds_ends_of_longer_organ():
    target, atlases = make_organ(4, 19, 0), [make_organ(6, 14, seed) for seed in (1, 2)]
    ranges = []
    for match_depth in (False, True):
        warped = register_centered(target, atlases, full_grid=True, method="affine", match_depth=match_depth)
        ranges.append(np.flatnonzero(warped.labels[0].any(axis=(1, 2)))[[0, -1]])
    assert ranges[0].tolist() == [6, 14] and np.abs(ranges[1] - [4, 19]).max() <= 1
