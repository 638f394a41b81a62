"""Small labelled images, and calibrated files of them."""

import numpy as np
import tifffile
from scipy import ndimage

import fusion_engine as fe
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.io.manifest import read_manifest
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.jobs.predict import PredictJob
from fusion_engine.jobs.train import train_to_file
from fusion_engine.pixel_classification.model import InputOptions
from fusion_engine.pixel_classification.settings import TrainingSettings

FAST_SETTINGS = {"method": "kb", "trees": 10, "samples": 1500, "augment": False}


def create_blobs(seed, shape=(64, 72), noise=10):
    """Return a noisy float32 image of bright blobs, and their binary labels."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    labels = (field > np.quantile(field, 0.75)).astype(np.uint8)
    return (100 + 50 * labels + rng.normal(0, noise, shape)).astype(np.float32), labels


def create_discs(seed, levels):
    """Return an image of one disc per intensity in `levels`, at random positions, and labels with one id per disc."""
    rng, (y, x), labels = np.random.default_rng(seed), np.indices((96, 96)), np.zeros((96, 96), np.uint8)
    for index, cell in enumerate(rng.permutation(16)[: len(levels)], 1):
        labels[np.hypot(y - 12 - 24 * (cell // 4), x - 12 - 24 * (cell % 4)) < rng.uniform(6, 9)] = index
    return (np.array([20, *levels])[labels] + rng.normal(0, 6, labels.shape)).astype(np.float32), labels


def fit_model(images, labels, masks=None, annotated_labels=None, **parameters):
    return fe.KernelBoost(**FAST_SETTINGS | parameters).fit(images, labels, masks, annotated_labels)


def run_training(manifest, out):
    train_to_file(manifest, out, TrainingSettings.from_boost_settings(BoostSettings(**FAST_SETTINGS)), InputOptions())


def run_prediction(model, images, out, **options):
    """Run the `predict` job, and return the first row of its summary."""
    return run_batch(PredictJob(model, **options), read_manifest(images), out, BatchOptions())[0]


def save_imagej(path, pixels, pixel_size=1.0, unit="um", axes="YX", **metadata):
    metadata |= {"axes": axes, "unit": unit}
    tifffile.imwrite(path, pixels, imagej=True, resolution=(1 / pixel_size,) * 2, metadata=metadata)
    return path


def save_ome(path, channels):
    """Save a mapping from channel names to (y, x) arrays."""
    metadata = {"axes": "CYX", "Channel": {"Name": list(channels)}}
    tifffile.imwrite(path, np.stack(list(channels.values())), ome=True, photometric="minisblack", metadata=metadata)
    return path


def compute_jaccard(predicted, truth, value=1):
    return np.sum((predicted == value) & (truth == value)) / np.sum((predicted == value) | (truth == value))
