"""Validate training examples."""

from collections.abc import Sequence

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.runtime.errors import InputError

_MIN_Z_CUT_SLICES = 8  # thinner stacks leave the XZ and YZ planes too little context
_MAX_SCRIBBLE_FRACTION = 0.1  # labels on a smaller fraction of the pixels are treated as scribbles
_CELL_SIDE = 16  # in pixels; counting the cells that strokes touch ignores the width of the brush
_MAX_CELLS_PER_LABEL = 80  # about 25 short strokes; with more, a cascade is more accurate than pseudo-labels
_MAX_STROKE_PIXELS = 200_000  # bounds the time to count cells


def check_examples(examples: Sequence[Example], label_count: int, settings: BoostSettings) -> None:
    """Raise InputError unless the examples are consistent, suit `settings` and contain at least two classes."""
    if not examples:
        raise InputError("there are no training images")
    first = examples[0]
    for example in examples:
        shape = example.channels.shape
        if shape[0] != len(first.channels):
            raise InputError(f"{example.name} has {shape[0]} channel(s), but {first.name} has {len(first.channels)}")
        if example.labels is None:
            raise InputError(f"{example.name} needs labels")
        expected_shape = None if first.prior is None else (label_count, *shape[1:])
        if expected_shape != (None if example.prior is None else example.prior.shape):
            raise InputError(f"{example.name}: every example needs a prior for each label, or none")
        if settings.z_cut and shape[1] < _MIN_Z_CUT_SLICES:
            raise InputError(f"Z-cut needs stacks of {_MIN_Z_CUT_SLICES}+ slices; {example.name} has {shape[1]}")
    if np.count_nonzero(sum(example.count_labels(label_count) for example in examples)) < 2:
        raise InputError(
            f"the labels of {first.name}{' and the other images' * (len(examples) > 1)} hold "
            "fewer than two classes; training needs examples of at least two"
        )


def has_scribbles(examples: Sequence[Example]) -> bool:
    """Test whether the labels are sparse. False with a prior, where the mask selects the region to correct."""
    labeled_count = sum(e.channels[0].size if e.mask is None else np.count_nonzero(e.mask) for e in examples)
    pixel_count = sum(e.channels[0].size if e.valid is None else np.count_nonzero(e.valid) for e in examples)
    return examples[0].prior is None and bool(labeled_count < _MAX_SCRIBBLE_FRACTION * pixel_count)


def has_few_strokes(examples: Sequence[Example]) -> bool:
    """Test whether the labels are scribbles that are too few to train a cascade or a network."""
    masks = [e.mask for e in examples if e.mask is not None and e.annotated is None]
    if len(masks) < len(examples) or sum(map(np.count_nonzero, masks)) > _MAX_STROKE_PIXELS:
        return False
    cell_labels = np.concatenate(list(map(_list_cell_labels, examples)))
    return len(cell_labels) <= _MAX_CELLS_PER_LABEL * len(np.unique(cell_labels)) and has_scribbles(examples)


def _list_cell_labels(example: Example) -> np.ndarray:
    """Return the label index of each distinct pair of a label and a cell that holds it."""
    assert example.mask is not None and example.labels is not None
    shape = example.mask.shape
    z, y, x = np.unravel_index(np.flatnonzero(example.mask), shape)
    cells = np.ravel_multi_index((z, y // _CELL_SIDE, x // _CELL_SIDE), shape)
    pairs = np.unique(example.labels[z, y, x].astype(np.int64) * example.mask.size + cells)
    return np.asarray(pairs // example.mask.size)
