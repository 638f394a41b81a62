"""A baseline pixel classifier like ilastik's: multi-scale features and a random forest.

    python pixel_forest.py train MANIFEST MODEL [UNLABELED]
    python pixel_forest.py predict MANIFEST MODEL DIRECTORY

It does not import fusion_engine, which would add to its process time. Its model is a pickle,
which only the benchmark that wrote it reads.
"""

import csv
import pickle
import sys
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

MAX_TRAINING_PIXELS = 100_000


def read_slices(path: Path) -> np.ndarray:
    """Return (z, y, x) pixels, or (z, y, x, channel) for a colour PNG whose channels differ."""
    if path.suffix == ".png":
        pixels = np.atleast_3d(Image.open(path))[None, ..., :3]
        return pixels[..., 0] if (pixels == pixels[..., :1]).all() else pixels
    pixels = tifffile.imread(path)
    return pixels.reshape(-1, *pixels.shape[-2:])


def compute_features(plane: np.ndarray) -> np.ndarray:
    channel_axis = -1 if plane.ndim == 3 else None
    maps = multiscale_basic_features(plane, sigma_min=1, sigma_max=16, workers=1, channel_axis=channel_axis)
    return maps.reshape(-1, maps.shape[-1])


def create_forest() -> RandomForestClassifier:
    return RandomForestClassifier(100, max_depth=16, max_samples=0.5, random_state=0)


def read_rows(manifest: str) -> list[tuple[str, Path, Path]]:
    directory = Path(manifest).parent
    with open(manifest, encoding="utf-8-sig", newline="") as file:
        return [(row["id"], directory / row["image"], directory / row["labels"]) for row in csv.DictReader(file)]


def train_forest(manifest: str, model: str, unlabeled: str = "-1") -> None:
    pairs = [
        (plane, labels.ravel(), np.flatnonzero(labels != np.int64(unlabeled)))
        for _, image, truth in read_rows(manifest)
        for plane, labels in zip(read_slices(image), read_slices(truth))
    ]
    fraction = min(1, MAX_TRAINING_PIXELS / sum(len(labeled) for _, _, labeled in pairs))
    rng, samples, targets = np.random.default_rng(0), [], []
    for plane, labels, labeled in pairs:
        if len(sampled := rng.choice(labeled, int(fraction * len(labeled)), replace=False)):
            samples.append(compute_features(plane)[sampled])
            targets.append(labels[sampled])
    forest = create_forest().fit(np.vstack(samples), np.concatenate(targets))
    Path(model).write_bytes(pickle.dumps(forest))


def predict_labels(manifest: str, model: str, directory: str) -> None:
    forest = pickle.loads(Path(model).read_bytes())
    Path(directory).mkdir(exist_ok=True)
    for name, image, _ in read_rows(manifest):
        planes = read_slices(image)
        labels = np.stack([forest.predict(compute_features(plane)) for plane in planes])
        labels, output = labels.reshape(planes.shape[:3]), Path(directory, f"{name}_labels{image.suffix}")
        if image.suffix == ".png":
            Image.fromarray(labels[0]).save(output, compress_level=1)
        else:
            tifffile.imwrite(output, labels.squeeze(), photometric="minisblack")


if __name__ == "__main__":
    {"train": train_forest, "predict": predict_labels}[sys.argv[1]](*sys.argv[2:])
