"""First scribbles against a pixel forest.

Each set gives 20 random crops of 512 × 512 pixels from its test images. A crop gets 3 to 10 strokes of up to
24 × 3 pixels per label, 4 to 8 pixels or more from the label's edges. Both classifiers train on these strokes and
segment the same crop. The score is the mean IoU of the nonzero labels, on every second row and column.

fusion-engine is `fe.PixelClassifier` with its defaults, which were chosen on crops of the training images. The
[pixel forest](microscopy.md) reads all channels. Times are median CPU times on one thread, with the kernels loaded.
Our fit includes the calibration of the [status](../methods/pixel-status.md). The preview is the napari plugin's:
one more stroke, the fit, and the probabilities of the crop.
"""

import numpy as np

import fusion_engine as fe
from bench.harness import Context, format_table, measure_cpu_time
from bench.microscopy_planes import TITLES, Plane, read_planes, sample_crop
from bench.peers.pixel_forest import compute_features, create_forest
from bench.scribbles import UNLABELED, draw_short_strokes
from fusion_engine.pixel_classification.preview import Preview

CROP_COUNT = 20
HEADER = (
    "Set",
    "Mean IoU",
    "Forest's",
    "Crops won",
    "Lowest IoU",
    "Forest's",
    "Worst difference",
    "Fit",
    "Forest's",
    "Preview",
)


def _compare_on_crop(crop: Plane, strokes: np.ndarray) -> tuple[float, float, float, float]:
    """Return our IoU, the forest's, and the two fit times."""
    scored, is_stroke = Plane(crop.image, crop.labels[::2, ::2]), strokes != UNLABELED
    seconds, model = measure_cpu_time(
        lambda: fe.PixelClassifier(unlabelled=UNLABELED, axes="CYX").fit(crop.image, strokes)
    )
    feature_seconds, features = measure_cpu_time(lambda: compute_features(np.moveaxis(crop.image, 0, -1)))
    features = features.reshape(*strokes.shape, -1)
    forest_seconds, forest = measure_cpu_time(lambda: create_forest().fit(features[is_stroke], strokes[is_stroke]))
    forest_labels = forest.predict(features[::2, ::2].reshape(scored.labels.size, -1)).reshape(scored.labels.shape)
    scores = map(scored.compute_mean_jaccard, (model.predict(crop.image)[..., ::2, ::2], forest_labels))
    return next(scores), next(scores), seconds, feature_seconds + forest_seconds


def _time_preview(crop: Plane, strokes: np.ndarray) -> float:
    preview, planes = Preview(), {0: (crop.image, np.where(strokes == UNLABELED, 0, strokes + 1))}
    preview.fit_strokes(planes)
    return measure_cpu_time(lambda: (preview.fit_strokes(planes), preview.predict_plane(crop.image)), 3)[0]


def _measure_set(context: Context, name: str) -> list[str]:
    planes, rng, results = read_planes(context.data_directory, name, "test"), np.random.default_rng(0), []
    for index in range(CROP_COUNT):
        crop = sample_crop(planes, index, rng)
        strokes = draw_short_strokes(crop.labels, 3 + index % 8, 4 + 2 * (index % 3), rng)
        results.append(_compare_on_crop(crop, strokes))
    ours, theirs, *times = np.transpose(results)
    return [
        TITLES[name],
        *(f"{scores.mean():.3f}" for scores in (ours, theirs)),
        f"{np.count_nonzero(ours > theirs)} of {CROP_COUNT}",
        *(f"{scores.min():.2f}" for scores in (ours, theirs)),
        f"{(ours - theirs).min():+.2f}",
        *(f"{seconds:.2f} s" for seconds in (*np.median(times, axis=1), _time_preview(crop, strokes))),
    ]


def run_benchmark(context: Context) -> str:
    return format_table(HEADER, [_measure_set(context, name) for name in TITLES])
