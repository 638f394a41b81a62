"""Look up the tags of one frame of a classic or enhanced DICOM file, and tolerate unparsable values.

Readers look up no tag that identifies a patient, so none can reach a message or an image file.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.values import convert_value

# The functional groups in which enhanced multi-frame files store the tags that classic files have at the top level.
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "CardiacSynchronizationSequence", "FrameContentSequence"),
    *("MRImageFrameTypeSequence", "CTImageFrameTypeSequence", "MREchoSequence", "MRDiffusionSequence"),
    *("MRModifierSequence", "SegmentIdentificationSequence", "DerivationImageSequence"),
)
UNPARSABLE = "unparsable"  # stands for a value that pydicom cannot decode

_get_tag = cache(Tag)  # a look-up by keyword takes longer than decoding the value


class PrivateTag(NamedTuple):
    """A vendor's tag, in the block that the vendor uses for it."""

    vendor: str  # the first word of the block's creator, or of Manufacturer
    tag: BaseTag
    vr: str  # for files that do not state it


class FrameTags:
    """The datasets that describe frame `index` of `dataset`, the most specific first."""

    def __init__(self, dataset: Any, index: int) -> None:
        self._dataset = dataset
        per_frame_groups = _get_items(dataset, _get_tag("PerFrameFunctionalGroupsSequence"))
        self._groups = [per_frame_groups[index]] if per_frame_groups else []
        self._groups += _get_items(dataset, _get_tag("SharedFunctionalGroupsSequence"))
        sequences = (_get_items(group, _get_tag(name)) for group in self._groups for name in _FUNCTIONAL_GROUPS)
        self._items = [*(item for items in sequences for item in items), dataset]

    def find_value(self, *keywords: str) -> Any:
        """Return the first value of any of `keywords`, which may be `UNPARSABLE`, or None."""
        for item in self._items:
            for keyword in keywords:
                if (value := get_value(item, _get_tag(keyword))) is not None:
                    return value
        return None

    def find_number(self, *keywords: str) -> float | None:
        """Return the first number that can be parsed, in the order of `keywords`."""
        return next((number for name in keywords if (number := to_number(self.find_value(name))) is not None), None)

    def find_text(self, *keywords: str) -> str:
        value = self.find_value(*keywords)
        return "" if value is None or value is UNPARSABLE else str(value)

    def find_private_value(self, private: PrivateTag, dataset: Any = None) -> Any:
        """Return the value of a vendor's tag in `dataset`, by default at the top level, or None."""
        dataset = self._dataset if dataset is None else dataset
        if (value := get_value(dataset, private.tag)) is None:
            return None
        creator = get_value(dataset, private.tag.private_creator) or self.find_text("Manufacturer")
        if not str(creator).upper().startswith(private.vendor):
            return None
        if not isinstance(value, bytes):
            return value
        try:
            return convert_value(private.vr, RawDataElement(private.tag, private.vr, len(value), value, 0, True, True))
        except Exception:  # as in `get_value`
            return None

    def find_private_item(self, private: PrivateTag) -> Any:
        """Return the first item of a vendor's functional group, or None."""
        sequences = (self.find_private_value(private, group) for group in self._groups)
        return next((items[0] for items in sequences if items and items is not UNPARSABLE), None)


def get_value(dataset: Any, tag: BaseTag) -> Any:
    """Return the value of `tag`, None if it is absent or empty, or `UNPARSABLE`."""
    if tag not in dataset.keys():  # noqa: SIM118 (the view's test is faster than the dataset's)
        return None
    try:
        value = dataset[tag].value
    except Exception:  # pydicom decodes on access, and raises many types for a malformed value
        return UNPARSABLE
    return None if isinstance(value, str | bytes) and not value else value


def to_list(value: Any) -> list[Any]:
    """Return the items of a value of any multiplicity."""
    return list(value) if isinstance(value, MultiValue | list | tuple) else [] if value is None else [value]


def to_number(value: Any) -> float | None:
    """Return the first item of `value` if it is a finite number, and otherwise None."""
    if value is None:
        return None
    try:
        number = float(value if isinstance(value, int | float) else to_list(value)[0])
    except (TypeError, ValueError, IndexError):
        return None
    return number if math.isfinite(number) else None


def _get_items(dataset: Any, tag: BaseTag) -> list[Any]:
    items = get_value(dataset, tag)
    if items is UNPARSABLE:  # it may hold the position or the rescale
        raise ValueError(f"the sequence {tag} is malformed")
    return items or []
