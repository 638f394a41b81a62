"""All metrics of one prediction against its truth, and summaries over many predictions."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fusion_engine.analysis.metrics import (
    ConfusionCounts,
    compute_image_metrics,
    compute_label_metrics,
    compute_nanmean,
    count_confusion,
)
from fusion_engine.analysis.object_matching import ObjectCounts, match_objects, pool_object_counts
from fusion_engine.analysis.surfaces import compute_surface_distances
from fusion_engine.core.images import LabelMap, merge_label_values
from fusion_engine.imaging.overlap import compute_confusion

SURFACE_METRICS = ("mean_surface_mm", "hausdorff95_mm", "hausdorff_mm")
_OVERLAP_METRICS = ("dice", "jaccard")


class Comparison(NamedTuple):
    """The confusion counts and the metrics of one prediction."""

    counts: ConfusionCounts
    labels: dict[int, dict[str, float]]  # the metrics of each label value


def compare_labels(
    truth: LabelMap,
    predicted: LabelMap,
    mask: np.ndarray | None = None,
    border: int = 0,
    annotated_values: Collection[int] | None = None,
) -> Comparison:
    """Compare two label maps on one grid. The ignored `border` applies to the counts, not to the distances.

    If the truth has `annotated_values`, its 0 means "none of those", and so does any other predicted label.
    """
    if annotated_values is not None:
        predicted = predicted.replace_values(dict.fromkeys(set(predicted.values.tolist()) - set(annotated_values), 0))
    counts = count_confusion(truth, predicted, mask, border)
    label_maps = merge_label_values([truth, predicted])
    values = label_maps[0].values
    first, second = (label_map.indices if mask is None else label_map.indices * mask for label_map in label_maps)
    by_index = compute_surface_distances(first, second, len(values), truth.grid.spacing)
    distances = {int(values[index]): surface for index, surface in by_index.items()}
    image_metrics, undefined = compute_image_metrics(counts), [math.nan] * len(SURFACE_METRICS)
    labels = {
        label: metrics | dict(zip(SURFACE_METRICS, distances.get(label, undefined))) | image_metrics
        for label, metrics in compute_label_metrics(counts).items()
    }
    return Comparison(counts, labels)


def compare_instances(
    truth: LabelMap, predicted: LabelMap, mask: np.ndarray | None = None, border: int = 0
) -> tuple[Comparison, ObjectCounts]:
    """Compare the union of the objects as label 1, and match the objects. `border` applies to the first only."""
    unions = [LabelMap.from_values((ids.indices > 0).view(np.uint8), ids.grid) for ids in (truth, predicted)]
    counts = match_objects(compute_confusion(truth.indices, predicted.indices, mask))
    return compare_labels(unions[0], unions[1], mask, border), counts


def summarize_objects(counts: Sequence[ObjectCounts]) -> list[dict[str, object]]:
    """Return a row per object metric, with its mean over images and its value for the pooled counts."""
    images = [item.to_metrics() for item in counts]
    rows: list[dict[str, object]] = [
        {"measure": name, "mean": compute_nanmean(image[name] for image in images), "pooled": pooled}
        for name, pooled in pool_object_counts(counts).to_metrics().items()
    ]
    absolute_errors = [abs(image["count_error"]) for image in images]
    rows.insert(3, {"measure": "absolute_count_error", "mean": compute_nanmean(absolute_errors)})
    return rows


def summarize_labels(comparisons: Sequence[Comparison]) -> list[dict[str, object]]:
    """Return a row per label (means over the images that have it, and pooled overlaps), then their mean."""
    by_label = defaultdict(list)
    for comparison in comparisons:
        for label, metrics in comparison.labels.items():
            by_label[label].append(metrics)
    summaries = {
        label: {name: compute_nanmean(entry[name] for entry in by_label[label]) for name in _OVERLAP_METRICS}
        | {f"pooled_{name}": pooled[name] for name in _OVERLAP_METRICS}
        | {name: compute_nanmean(entry[name] for entry in by_label[label]) for name in SURFACE_METRICS}
        for label, pooled in compute_label_metrics(_pool_counts(comparisons)).items()
    }
    rows: list[dict[str, object]] = [
        {"label": label, "images": len(by_label[label]), **summaries[label]} for label in summaries
    ]
    if len(rows) > 1:
        names = next(iter(summaries.values()))
        means = {name: compute_nanmean(entry[name] for entry in summaries.values()) for name in names}
        rows.append({"label": "mean", "images": len(comparisons), **means})
    return rows


def summarize_images(comparisons: Sequence[Comparison]) -> list[dict[str, object]]:
    """Return a row per image-level metric, with its mean over images and its value for the pooled counts."""
    per_image = [compute_image_metrics(comparison.counts) for comparison in comparisons]
    return [
        {"measure": name, "mean": compute_nanmean(image[name] for image in per_image), "pooled": pooled}
        for name, pooled in compute_image_metrics(_pool_counts(comparisons)).items()
    ]


def _pool_counts(comparisons: Sequence[Comparison]) -> ConfusionCounts:
    pooled: ConfusionCounts = Counter()
    for comparison in comparisons:
        pooled.update(comparison.counts)
    return pooled
