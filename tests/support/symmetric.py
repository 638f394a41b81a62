"""Small synthetic heads that are symmetric from left to right: a pair of glands beside a midline organ."""

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.core.label_legend import LabelLegend

GRID = Grid.from_spacing((20, 28, 44), (2, 2, 2))
LEFT, RIGHT, MIDLINE = 1, 2, 3
LEGEND = LabelLegend({LEFT: "Gland_L", RIGHT: "Gland_R", MIDLINE: "Stem"})


def mask_ellipsoid(center, radii):
    return np.linalg.norm((np.indices(GRID.shape).T - center) / radii, axis=-1).T < 1


def generate_head(seed, values=(LEFT, RIGHT, MIDLINE), midline_x=21.5):
    """Generate a head in which only the label `values` are labelled. The patient's left is at high x."""
    rng, labels = np.random.default_rng(seed), np.zeros(GRID.shape, np.uint8)
    for value, center in ((LEFT, (9.5, 10, 32)), (RIGHT, (9.5, 10, 11)), (MIDLINE, (9.5, 20, midline_x))):
        labels[mask_ellipsoid(center + rng.uniform(-0.5, 0.5, 3), rng.uniform(3.6, 4.4, 3))] = value
    voxels = mask_ellipsoid((9.5, 13.5, 21.5), (9, 13, 20)) + np.array([0, 1, 1, -0.6])[labels]
    image = Image((voxels + rng.normal(0, 0.05, GRID.shape)).astype(np.float32), GRID)
    return Scan(f"head{seed}", (image,), LabelMap.from_values(labels * np.isin(labels, values), GRID))
