"""The `train` job: train a pixel classifier from a manifest, and write it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import PIL.Image
from PIL.PngImagePlugin import PngInfo

from fusion_engine.boosting.model.visualization import render_kernels
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.atlases import load_rows
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.scans import load_channel_frames
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.jobs.batch.hashing import describe_row, hash_configuration
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.model_file import load_model, save_model
from fusion_engine.pixel_classification.objects.model import BOUNDARY, INTERIOR
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.pixel_classification.training import train_from_scans
from fusion_engine.runtime.errors import UsageError

_INSTANCE_LEGEND = LabelLegend({INTERIOR: "object interiors", BOUNDARY: "object boundaries"})
_HASH_KEY = "fusion-engine source hash"  # of the PNG text chunk that says which model the kernels belong to


def train_to_file(
    images: Path,
    out: Path,
    settings: TrainingSettings,
    options: InputOptions,
    *,
    kernels: Path | None = None,
    label_names: Path | None = None,
    unlabelled: float | None = None,
    data_root: Path | None = None,
    overwrite: bool = False,
) -> bool:
    """Train on the manifest `images`, and write the model to `out` and a PNG of its kernels to `kernels`.

    Return False if `out` is kept, because it was made from the same inputs and settings.
    """
    if kernels and (kernels.suffix.lower() != ".png" or kernels.resolve() == out.resolve()):
        raise UsageError(f"--kernels must name a .png file other than the model, got {kernels}")
    if kernels and not settings.requires_kernelboost:
        if settings.requires_network:
            raise UsageError("--kernels draws the kernels of KernelBoost, so it cannot be used with the network")
        settings = replace(settings, method=settings.to_boost_settings().method)
    rows = read_manifest(images, data_root, labelled=True)
    legend = read_legend(label_names) if label_names else LabelLegend()
    inputs = [images, *filter(None, [label_names]), *(path for row in rows for path in row.list_files(labels=True))]
    outputs = OutputGuard(inputs, overwrite)
    outputs.check_paths([out, kernels])
    descriptions = [describe_row(row, labels=True) for row in rows]
    source_hash = hash_configuration(asdict(settings), options, unlabelled, legend.to_dict(), descriptions)
    has_model = outputs.check_reusable(out, lambda path: load_model(path).source_hash == source_hash)
    has_kernels = kernels and outputs.check_reusable(kernels, lambda path: _read_png_hash(path) == source_hash)
    if has_model:
        model = load_model(out)
    else:
        model = _train_from_rows(rows, settings, options, unlabelled)
        model = replace(model, legend=model.legend.merge(legend.select(model.classes)), source_hash=source_hash)
        with outputs.write_atomically(out) as staged:
            save_model(staged, model)
    if kernels and not has_kernels:
        text = PngInfo()
        text.add_text(_HASH_KEY, source_hash)
        with outputs.write_atomically(kernels) as staged:
            render_kernels(model.cascade).save(staged, "PNG", pnginfo=text)
    return not has_model


def describe_scores(model: PixelModel) -> str:
    """Describe the model's accuracy on held-out training labels; return "" if none were held out."""
    if not (scores := model.validation_scores):
        return ""
    legend = _INSTANCE_LEGEND if model.objects.has_boundaries else model.legend
    details = ", ".join(f"{legend.get_name(value)}: {score:.3f}" for value, score in scores.items())
    return f"expected IoU {fmean(scores.values()):.3f}, from held-out training labels ({details})"


def _train_from_rows(
    rows: Sequence[Row], settings: TrainingSettings, options: InputOptions, unlabelled: float | None
) -> PixelModel:
    load_frames = partial(load_channel_frames, axes=options.axes, unlabelled=unlabelled)
    # No variable holds the scans, so that training can free those that it has converted.
    return train_from_scans(
        [scan for frames in load_rows(rows, load_frames) for scan in frames], settings, options, unlabelled is not None
    )


def _read_png_hash(path: Path) -> object:
    with wrap_read_errors(path), PIL.Image.open(path, formats=["PNG"]) as image:
        return image.info.get(_HASH_KEY)
