"""The status of a pixel classifier's result.

Three models train on each microscopy set: KernelBoost with its defaults, a network of 300 steps (with `--full`,
the default number), and the classifier for few strokes, on one crop. They segment up to six test images as they are,
and two of them under each perturbation. Stacks are treated as separate slices. The
[score's weights](../methods/pixel-status.md) were fitted on training images only.

- *Mild:* blur of σ = 1 pixel, noise of 0.1 standard deviations, a gamma of 0.7, or 0.85 times the magnification.
- *Unsuitable:* inverted contrast, a quarter or four times the magnification, blur of σ = 8, noise of three standard
  deviations, noise alone, or an image of another modality.

A result is *good* if its IoU is at least 0.9 times the median of the model's unperturbed results; for few strokes,
of its result on the crop that has the strokes. A cause is *named* if the message gives the perturbation.
The time is the extra CPU time of `predict` on arrays in memory, against the check of a model without a calibration.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter
from skimage.transform import rescale

import fusion_engine as fe
from bench.harness import Context, format_table, measure_cpu_time
from bench.microscopy_planes import TITLES, Plane, read_planes, sample_crop
from bench.scribbles import UNLABELED, draw_short_strokes

GOOD_FRACTION = 0.9
# The words that name each unsuitable perturbation in a message.
CAUSES = {
    "Inverted contrast": "inverted",
    "A quarter of the magnification": "less magnified",
    "Four times the magnification": "more magnified",
    "Blur": "blurred",
    "Noise": "nois",
    "Blank": "blank",
    "Another modality": "another modality",
}
UNPERTURBED, MILD = "Unperturbed", "Mild"
LEARNERS = ("KernelBoost", "Network", "Few strokes")


class Result(NamedTuple):
    """The status of one prediction."""

    kind: str
    is_good: bool
    message: str


def _rescale_plane(plane: Plane, factor: float) -> Plane:
    image = rescale(plane.image.astype(np.float32), factor, order=3 if factor > 1 else 1, channel_axis=0)
    return Plane(image, rescale(plane.labels, factor, order=0, anti_aliasing=False))


def _crop_most_labelled_quarter(plane: Plane) -> Plane:
    side = min(plane.labels.shape) // 4
    crops = [plane.crop(row * side, column * side, side) for row in range(4) for column in range(4)]
    return max(crops, key=lambda crop: crop.labels.std())


def _iter_cases(planes: list[Plane], others: list[Plane]) -> Iterator[tuple[str, Plane]]:
    """Yield each test case with its kind. `others` are images of other modalities."""
    rng = np.random.default_rng(0)
    yield from ((UNPERTURBED, plane) for plane in planes[:6])
    for index, plane in enumerate(planes[:2]):
        image, labels = plane.image.astype(np.float32), plane.labels
        noise = rng.normal(0, image.std(), image.shape).astype(np.float32)
        yield MILD, Plane(image + 0.1 * noise if index else gaussian_filter(image, (0, 1, 1)), labels)
        yield MILD, _rescale_plane(plane, 0.85) if index else Plane(255 * (image / 255) ** 0.7, labels)
        gray = others[index].image.mean(axis=0, dtype=np.float32)
        unsuitable = (
            Plane(255 - image, labels),
            _rescale_plane(plane, 0.25),
            _rescale_plane(_crop_most_labelled_quarter(plane), 4),
            Plane(gaussian_filter(image, (0, 8, 8)), labels),
            Plane(image + 3 * noise, labels),
            Plane(np.rint(np.median(image) + 0.1 * noise), 0 * labels),
            Plane(np.array([gray] * len(image)), np.zeros(gray.shape, np.uint8)),
        )
        yield from zip(CAUSES, unsuitable)


def _predict_with_message(model: Any, plane: Plane) -> tuple[float, str]:
    """Return the IoU of the prediction, and the warning that it logs."""
    logger, handler = logging.getLogger("fusion_engine"), BufferingHandler(100)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        score = plane.compute_mean_jaccard(model.predict(plane.image))
    finally:
        logger.removeHandler(handler)
    return score, " ".join(record.getMessage() for record in handler.buffer)


def _iter_models(context: Context, name: str) -> Iterator[tuple[Any, float | None]]:
    """Yield a model for each of LEARNERS, with the IoU that defines a good result if it is not the median."""
    planes, rng = read_planes(context.data_directory, name, "train"), np.random.default_rng(0)
    images, labels = map(list, zip(*planes))
    yield fe.KernelBoost(axes="CYX").fit(images, labels), None
    step_count = None if context.full else 300
    yield fe.PixelClassifier(method="unet", training_steps=step_count, axes="CYX").fit(images, labels), None
    crop = sample_crop(planes, 0, rng)
    model = fe.PixelClassifier(unlabelled=UNLABELED, axes="CYX").fit(
        crop.image, draw_short_strokes(crop.labels, 6, 6, rng)
    )
    yield model, crop.compute_mean_jaccard(model.predict(crop.image))


def _time_prediction(model: Any, image: np.ndarray) -> list[float]:
    """Return the CPU time with the calibration, and without it."""
    times = []
    for calibration in model.model_.calibration, None:
        model.model_ = replace(model.model_, calibration=calibration)
        times.append(measure_cpu_time(lambda: model.predict(image), 2)[0])
    return times


def _format_fraction(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags):.0%})" if flags else "none"


def _summarize_results(results: list[Result]) -> dict[str, str]:
    """Return the cells of one learner's column, by row title."""
    unsuitable = [result for result in results if result.kind in CAUSES]
    groups = {
        "**Unsuitable images flagged**": unsuitable,
        **{kind: [result for result in results if result.kind == kind] for kind in CAUSES},
        "Those whose result is not good": [result for result in unsuitable if not result.is_good],
        "**Good results flagged**, unperturbed or mild": [r for r in results if r.is_good and r.kind not in CAUSES],
        "Unperturbed only": [result for result in results if result.is_good and result.kind == UNPERTURBED],
        "Of all images, unsuitable ones included": [result for result in results if result.is_good],
    }
    cells = {title: _format_fraction([bool(result.message) for result in group]) for title, group in groups.items()}
    return cells | {"Causes named": _format_fraction([CAUSES[r.kind] in r.message for r in unsuitable if r.message])}


def run_benchmark(context: Context) -> str:
    tests = {name: read_planes(context.data_directory, name, "test") for name in TITLES}
    results, times, names = defaultdict(list), defaultdict(list), list(TITLES)
    for index, name in enumerate(names):
        others = [tests[names[(index + offset) % len(names)]][0] for offset in (2, 4)]
        cases = list(_iter_cases(tests[name], others))
        for learner, (model, reference) in zip(LEARNERS, _iter_models(context, name)):
            outcomes = [(kind, *_predict_with_message(model, plane)) for kind, plane in cases]
            reference = reference or float(np.median([score for kind, score, _ in outcomes if kind == UNPERTURBED]))
            results[learner] += [
                Result(kind, score >= GOOD_FRACTION * reference, text) for kind, score, text in outcomes
            ]
            times[learner].append(_time_prediction(model, tests[name][0].image))
    columns = [
        _summarize_results(results[learner]) | {"Extra time": f"{np.divide(*np.sum(times[learner], axis=0)) - 1:.0%}"}
        for learner in LEARNERS
    ]
    return format_table(
        ("Measure", *LEARNERS), [(title, *(column[title] for column in columns)) for title in columns[0]]
    )
