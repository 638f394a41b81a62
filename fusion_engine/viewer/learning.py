"""The Pixels widget's work on its worker threads: the live preview, the full training and predictions."""

import hashlib
import logging
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import fusion_engine as fe
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.adapters import convert_to_volume
from fusion_engine.io.atomic import check_writable
from fusion_engine.io.manifest import Row
from fusion_engine.io.stacks import open_stack
from fusion_engine.jobs.manifest.builder import list_images
from fusion_engine.runtime.errors import InputError, UsageError
from fusion_engine.runtime.progress import track_progress
from fusion_engine.viewer.painted_image import PaintedImage, PlaneIndex

if TYPE_CHECKING:
    from fusion_engine.api.estimator_classifier import PixelClassifier

log = logging.getLogger(__name__)

_MAX_CACHED_BYTES = 2**29  # of planes, which a lazy array would otherwise decode again after every stroke
_MAX_TRAINING_VALUES = 2**28  # of an image that training reads entirely: 1 GiB as float32
_CONTEXT_SLICES = 4  # read on each side of the painted slices of a larger stack


class FileSource(NamedTuple):
    """How the commands must read a file to get the channels of its layers."""

    path: Path
    axes: str | None
    channels: tuple[int, ...]  # counting from 1; empty for all, in the file's order


class LivePreview:
    """The quick classifier of the strokes of all images. One thread at a time may use it."""

    def __init__(self) -> None:
        self._planes: OrderedDict[Any, np.ndarray] = OrderedDict()
        self._classifiers: dict[bool, Any] = {}  # by whether each plane is normalised
        self._fitted: tuple[str, np.ndarray] | None = None  # the hash of the strokes, and their classes

    def predict_view(
        self, images: Sequence[PaintedImage], index: PlaneIndex, box: tuple[slice, slice]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the labels and the uncertainty in percent of `box`, in the plane `index` of `images[0]`.

        Return None if fewer than two classes are painted.
        """
        from fusion_engine.pixel_classification.preview import Preview

        view, normalise = self._read_plane(images[0], index), images[0].strokes.shape[1] == 1
        strokes = _copy_strokes(images)
        if _count_classes(strokes) < 2:
            _load_preview_kernels()
            return None
        _check_channel_counts([images[0], *(image for image, _ in strokes)])
        if normalise not in self._classifiers:
            self._classifiers[normalise] = Preview(normalise)
        classifier, strokes_hash = self._classifiers[normalise], _hash_strokes(strokes, normalise)
        if not self._fitted or self._fitted[0] != strokes_hash:
            planes = {(image.key, at): (self._read_plane(image, at), strokes[image, at]) for image, at in strokes}
            self._fitted = None  # stays so if the training is cancelled
            self._fitted = strokes_hash, classifier.fit_strokes(planes)
        probabilities = classifier.predict_plane(view, box)
        return _select_labels(probabilities, self._fitted[1])

    def _read_plane(self, image: PaintedImage, index: PlaneIndex) -> np.ndarray:
        key = image.key, index
        plane = self._planes.pop(key) if key in self._planes else image.read_plane(index).astype(np.float32)
        while self._planes and sum(cached.nbytes for cached in self._planes.values()) > _MAX_CACHED_BYTES:
            self._planes.popitem(last=False)
        self._planes[key] = plane
        return plane


@dataclass(frozen=True)
class TrainedModel:
    """A fully trained classifier, with what identifies its training data."""

    classifier: "PixelClassifier"
    strokes_hash: str
    file_axes: str | None  # with which the training files were read

    def save(self, path: Path, legend: LabelLegend) -> None:
        from fusion_engine.pixel_classification.model_file import save_model

        save_model(path, replace(self.classifier.model_, legend=legend.select(self.classifier.classes_)))

    def segment_image(self, image: PaintedImage) -> np.ndarray:
        """Return the (frame, z, y, x) labels of `image`, as `predict` gives them for its file."""
        predictor = copy(self.classifier)
        if source := find_file_source(image):
            predictor.set_params(axes=source.axes, channels=source.channels or None)
            return convert_to_volume(predictor.predict(source.path)).values.reshape(image.strokes.shape)
        labels = np.zeros(image.strokes.shape, np.uint8)
        predictor.set_params(axes="CZYX", channels=None)
        with track_progress("Segmenting the frames", len(labels)) as advance:
            for frame in range(len(labels)):
                labels[frame] = predictor.predict(image.read_block(frame)).reshape(labels.shape[1:])
                advance()
        return labels

    def segment_directory(self, directory: Path, output_directory: Path, legend: LabelLegend) -> list[dict[str, Any]]:
        """Run `predict` on the images in `directory`, and return its summary. The model is saved with the results."""
        from fusion_engine.jobs.batch.job import BatchOptions
        from fusion_engine.jobs.batch.runner import run_batch
        from fusion_engine.jobs.predict import PredictJob
        from fusion_engine.pixel_classification.model import InputOptions

        rows = [Row(str(entry["id"]), Path(entry["image"])) for entry in list_images(str(directory), {})]
        check_writable(output_directory)
        name = hashlib.sha256(repr((self.strokes_hash, legend.to_dict())).encode()).hexdigest()[:8]
        if not (model_path := output_directory.resolve() / f"pixels_{name}.model").exists():
            self.save(model_path, legend)
        job = PredictJob(model_path, options=InputOptions(self.file_axes))
        return run_batch(job, rows, output_directory, BatchOptions())


def train_model(images: Sequence[PaintedImage], preset: str, previous: TrainedModel | None) -> TrainedModel:
    """Train on the strokes of `images`. Return `previous` if it was trained on the same strokes with `preset`."""
    strokes = _copy_strokes(images)
    if _count_classes(strokes) < 2:
        raise UsageError("paint at least two classes first")
    strokes_hash = _hash_strokes(strokes, preset)
    if previous and previous.strokes_hash == strokes_hash:
        return previous
    painted = list(dict.fromkeys(image for image, _ in strokes))
    _check_channel_counts(painted)
    sources = list(filter(None, map(find_file_source, painted)))
    is_small = all(image.strokes.size * image.channel_count <= _MAX_TRAINING_VALUES for image in painted)
    classifier = fe.PixelClassifier(preset=preset, unlabelled=0)
    if is_small and len(sources) == len(painted) and len({source[1:] for source in sources}) == 1:
        # From files, the model also learns the pixel size and the channel names, exactly as `train` does.
        classifier.set_params(axes=sources[0].axes, channels=sources[0].channels or None)
        classifier.fit([source.path for source in sources], [_to_file_layout(image.strokes) for image in painted])
    else:
        blocks = [block for image in painted for block in _cut_painted_blocks(image, strokes, is_small)]
        classifier.set_params(axes="CZYX").fit(*map(list, zip(*blocks)))
        classifier.model_ = replace(classifier.model_, axes=None)  # files have their own
    return TrainedModel(classifier, strokes_hash, sources[0].axes if sources else None)


def find_file_source(image: PaintedImage) -> FileSource | None:
    """Find how to read `image.path` as the layers show it; None if there is no file, or its pixels differ."""
    if image.path is None:
        return None
    frame_count, depth = image.strokes.shape[:2]
    frame, z = frame_count // 2, depth // 3  # an asymmetric position tells permuted axes apart
    plane = image.read_plane((frame, z))
    is_rgb = image.layer_arrays[0].ndim > len(image.axes)
    for axes in (None, image.axes + "C" * is_rgb):
        with suppress(InputError, UsageError), open_stack(Row(image.name, image.path), axes) as stack:
            if (stack.frame_count, *stack.frame_grid.shape) != image.strokes.shape:
                continue
            stored = stack.sources[0].read_slice(frame * depth + z)
            numbers: list[int] = []
            for channel in plane:
                matches = [n for n, other in enumerate(stored, 1) if np.array_equal(channel, other, equal_nan=True)]
                numbers += [number for number in matches if number not in numbers][:1]
            if len(numbers) == len(plane):
                is_all = numbers == list(range(1, len(stored) + 1))
                return FileSource(image.path, axes, () if is_all else tuple(numbers))
    log.info("%s differs from %s, so its layers are used", image.name, image.path)
    return None


@cache
def _load_preview_kernels() -> None:
    """Preview a small image, so that the kernels load while the user paints the first strokes."""
    from fusion_engine.pixel_classification.preview import Preview

    image, strokes = np.random.default_rng(0).random((1, 64, 64), np.float32), np.zeros((64, 64), np.uint8)
    image[:, 32:] += 1
    strokes[8], strokes[56] = 1, 2
    preview = Preview()
    preview.fit_strokes({"example": (image, strokes)})
    preview.predict_plane(image)


type _Strokes = dict[tuple[PaintedImage, PlaneIndex], np.ndarray]


def _copy_strokes(images: Sequence[PaintedImage]) -> _Strokes:
    """Copy the painted planes, in an order that does not depend on which image is in view."""
    return {
        (image, index): image.strokes[index].copy()
        for image in sorted(images, key=lambda image: image.name)
        for index in image.list_painted_planes()
    }


def _count_classes(strokes: _Strokes) -> int:
    return len({value for plane in strokes.values() for value in np.unique(plane[plane != 0]).tolist()})


def _hash_strokes(strokes: _Strokes, setting: object) -> str:
    digest = hashlib.sha256(repr((setting, [(image.key, index) for image, index in strokes])).encode())
    for plane in strokes.values():
        digest.update(plane)
    return digest.hexdigest()


def _check_channel_counts(images: Sequence[PaintedImage]) -> None:
    counts = {image.name: image.channel_count for image in images}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"all painted images need the same channels, but {listed}; remove an image, or select others")


def _select_labels(probabilities: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the most probable of `values`, and 100% minus its lead over the runner-up, as ilastik defines it."""
    first, second = probabilities[0].copy(), np.zeros_like(probabilities[0])
    labels = np.full(first.shape, values[0], np.uint8)
    for value, probability in zip(values[1:], probabilities[1:]):
        labels[probability > first] = value
        second = np.maximum(second, np.minimum(first, probability))
        first = np.maximum(first, probability)
    return labels, np.rint(100 * (1 - first + second)).astype(np.uint8)


def _to_file_layout(strokes: np.ndarray) -> np.ndarray:
    """Copy (frame, z, y, x) strokes. A 2D time-lapse has time on its z axis, as its file does."""
    return np.array(strokes.squeeze(tuple(axis for axis in (0, 1) if strokes.shape[axis] == 1)))


def _cut_painted_blocks(image: PaintedImage, strokes: _Strokes, is_small: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (channel, z, y, x) pixels and (z, y, x) strokes: each painted frame, or its slices near strokes."""
    depth, blocks = image.strokes.shape[1], []
    planes = {index: plane for (owner, index), plane in strokes.items() if owner is image}
    for frame in dict.fromkeys(frame for frame, _ in planes):
        painted = np.array([z for other, z in planes if other == frame])
        margin = depth if is_small else _CONTEXT_SLICES
        for group in np.split(painted, np.flatnonzero(np.diff(painted) > 2 * margin) + 1):
            start = max(group[0] - margin, 0)
            pixels = image.read_block(frame, slice(start, group[-1] + margin + 1))
            labels = np.zeros(pixels.shape[1:], image.strokes.dtype)
            labels[group - start] = [planes[frame, z] for z in group]
            blocks.append((pixels, labels))
    return blocks
