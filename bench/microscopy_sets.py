"""The microscopy data sets, and how each is scored."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from fusion_engine.analysis.metrics import compute_label_metrics, count_confusion
from fusion_engine.core.images import LabelMap


class Dataset(NamedTuple):
    """A data set's title and scoring rule."""

    title: str
    border: int = 0  # width in pixels of the ignored band around the reference labels
    per_image: bool = False  # average over images instead of pooling their pixels
    metric: str = "IoU"  # or "Dice"

    def compute_voc(self, truths: list[LabelMap], predictions: list[LabelMap]) -> np.ndarray:
        """Return the VOC (Jaccard index) of each foreground label, without the border."""
        return self._compute_scores(truths, predictions, "voc", self.border)

    def compute_metric(self, truths: list[LabelMap], predictions: list[LabelMap]) -> np.ndarray:
        """Return `metric` for each foreground label, over all pixels."""
        return self._compute_scores(truths, predictions, "dice" if self.metric == "Dice" else "voc", 0)

    def _compute_scores(self, truths: list[LabelMap], predictions: list[LabelMap], key: str, border: int) -> np.ndarray:
        counts = [count_confusion(*pair, border=border) for pair in zip(truths, predictions, strict=True)]
        groups = counts if self.per_image else [sum(counts, Counter())]
        scores = [[label[key] for label in compute_label_metrics(group).values()] for group in groups]
        return np.mean(scores, axis=0)


REPORT_DATASETS = {  # those of the ablation study
    "nih3t3": Dataset("NIH-3T3 nuclei", per_image=True),
    "lucchi": Dataset("CA1 mitochondria", border=1),
    "vnc": Dataset("VNC membrane / mitochondrion"),
}
DATASETS = REPORT_DATASETS | {
    "monuseg": Dataset("MoNuSeg nuclei", per_image=True, metric="Dice"),
    "sandstone": Dataset("Sandstone, four materials"),
}


def format_scores(scores: np.ndarray) -> str:
    return " / ".join(f"{score:.3f}" for score in scores)
