"""Display colours as DICOM encodes them: CIELab, scaled to 16 bits."""

from collections.abc import Sequence

import numpy as np
from skimage.color import lab2rgb, rgb2lab

from fusion_engine.core.label_legend import Color

_OFFSETS, _SCALES = np.array([0, 128, 128]), 0xFFFF / np.array([100, 255, 255])


def encode_cielab(color: Color) -> list[int]:
    return np.rint((rgb2lab(np.array(color) / 255) + _OFFSETS) * _SCALES).clip(0, 0xFFFF).astype(int).tolist()


def decode_cielab(components: Sequence[int]) -> Color:
    red, green, blue = np.rint(255 * lab2rgb(np.array(components) / _SCALES - _OFFSETS)).astype(int).tolist()
    return red, green, blue
