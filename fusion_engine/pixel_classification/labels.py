"""Turn the label maps of a training set into classes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.core.images import Scan, get_index_dtype
from fusion_engine.pixel_classification.instances import has_instance_ids, may_have_instance_ids
from fusion_engine.pixel_classification.scribbles import find_unlabelled_value
from fusion_engine.runtime.errors import InputError

log = logging.getLogger(__name__)

_DOMINANT_FRACTION = 0.95  # a value on more of the pixels than this may mark unlabelled pixels
_MIN_CONFLUENT_OBJECTS = 12  # without background, fewer ids are classes with one stroke or region each


def unify_label_indices(examples: Sequence[Example], scans: Sequence[Scan]) -> tuple[list[Example], np.ndarray]:
    """Reindex the labels of each scan's example to the sorted values inside all masks, and return those values.

    They need not include 0.
    """
    scan_values = [scan.labels.values for scan in scans if scan.labels]
    values = np.unique(np.concatenate([v[e.count_labels(len(v)) > 0] for e, v in zip(examples, scan_values)]))
    unified = []
    for example, scan, own_values in zip(examples, scans, scan_values, strict=True):
        table = np.searchsorted(values[:-1], own_values).astype(get_index_dtype(values))
        annotated = None if scan.annotated_values is None else np.isin(values, [0, *scan.annotated_values])
        is_partial = annotated is not None and 0 in values and not annotated.all()
        unified.append(replace(example, labels=table[example.labels], annotated=annotated if is_partial else None))
    return unified, values


def check_scribbles(scans: Sequence[Scan]) -> None:
    """Raise InputError if the labels are evidently scribbles, whose unlabelled value would be learned as a class."""
    if (value := find_unlabelled_value(scans)) is not None:
        raise InputError(
            f"{_describe_labels([scan.image.name for scan in scans])} look like scribbles, in which {value} marks the "
            f"unlabelled pixels; pass --unlabelled {value} (unlabelled={value} in Python), or --unlabelled -1 if "
            "every pixel is labelled"
        )


def warn_of_dominant_label(examples: Sequence[Example], values: np.ndarray) -> None:
    """Warn if one of several labels covers nearly all pixels, as in scribbles that `check_scribbles` misses."""
    if len(values) > 2 and all(example.mask is None for example in examples):
        counts = np.sum([example.count_labels(len(values)) for example in examples], axis=0)
        if counts.max() > _DOMINANT_FRACTION * counts.sum():
            value = values[counts.argmax()]
            log.warning(
                f"nearly all pixels have the value {value}, which is learned as a label; "
                f"if these are scribbles, pass --unlabelled {value}"
            )


def merge_instances(examples: Sequence[Example], values: np.ndarray) -> list[Example] | None:
    """Return the examples with every object as index 1 if their labels hold one id per object, else None."""
    has_background = values[0] == 0
    if (not has_background and len(values) < _MIN_CONFLUENT_OBJECTS) or not has_instance_ids(examples, values):
        if has_background and may_have_instance_ids(examples, values):
            log.warning(
                "%s have one region per value, and each value is learned as a class; "
                "if they number objects, pass --instances",
                _describe_labels([example.name for example in examples]),
            )
        return None
    finding = f"{_describe_labels([example.name for example in examples])} look like instance ids, one per object"
    alternative = "if the ids are classes, list them in annotated_labels"
    if not has_background:
        raise InputError(f"{finding}, and have no background; pass --instances, or, {alternative}")
    remedy = "to separate and count them, pass --instances"
    log.warning("%s, so all objects are learned as one class, label 1; %s; %s", finding, remedy, alternative)
    return [replace(e, labels=np.asarray(e.labels != 0).view(np.uint8), annotated=None) for e in examples]


def _describe_labels(image_names: Sequence[str]) -> str:
    return f"the labels of {image_names[0]}{' and the other images' * (len(set(image_names)) > 1)}"
