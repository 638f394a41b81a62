"""Small synthetic images: bright discs (label 1) and striped discs (label 2) in noise."""

import numpy as np
from scipy.ndimage import gaussian_filter

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training.trainer import train_model

FAST_SETTINGS = {"trees": 30, "samples": 2000, "levels": 2, "augment": False}


def create_example(seed, shape=(1, 90, 110), label_count=3, noise=12):
    rng, (z, y, x) = np.random.default_rng(seed), np.indices(shape)
    truth = np.zeros(shape, np.uint8)
    for index in range(max(4, shape[1] * shape[2] // 1200)):
        center = rng.uniform(0, shape)
        distance = np.sqrt((z - center[0]) ** 2 + (y - center[1]) ** 2 + (x - center[2]) ** 2)
        truth[distance < rng.uniform(8, 13)] = 1 + index % (label_count - 1)
    image = 100 + 50 * (truth == 1) + 45 * (truth == 2) * np.sin(1.3 * (x + y))
    return Example((image + rng.normal(0, noise, shape)).astype(np.float32)[None], truth)


def train_fast_model(examples=None, label_count=3, **settings):
    examples = examples or [create_example(seed, label_count=label_count) for seed in range(3)]
    return train_model(examples, np.arange(label_count), BoostSettings(**FAST_SETTINGS | settings))


def compute_min_jaccard(predicted, truth):
    """Return the Jaccard index of the worst label."""
    pairs = [(predicted == value, truth == value) for value in np.unique(truth)]
    return min((a & b).sum() / (a | b).sum() for a, b in pairs)


def create_nuclei(seed, side=192):
    """Return textured discs with blurred edges, whose mask holds three short strokes per label, away from the edges."""
    rng, (y, x) = np.random.default_rng(seed), np.indices((side, side))
    centers = np.argwhere(np.ones((side // 64,) * 2)) * 64 + rng.integers(24, 40, ((side // 64) ** 2, 2))
    truth = np.any([np.hypot(y - row, x - column) < 15 for row, column in centers], axis=0)
    texture = 40 * gaussian_filter(rng.normal(size=truth.shape), 1)
    image = 20 + gaussian_filter(truth * (60 + texture), 1.5) + rng.normal(0, 1, truth.shape)
    mask = np.zeros(truth.shape, bool)
    for index, (row, column) in enumerate(centers[::4][:3]):
        mask[row - 1 : row + 2, column - 7 : column + 7] = True
        mask[index * 60 : index * 60 + 2, 50:70] = True
    return Example(image.astype(np.float32)[None, None], truth.astype(np.uint8)[None], mask[None])
