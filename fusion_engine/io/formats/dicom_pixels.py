"""Decode the pixel data of a DICOM file, and find its declared padding."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, convert_color_space, pixel_array
from pydicom.tag import Tag

from fusion_engine.io.formats.dicom_tags import get_value, to_list, to_number
from fusion_engine.runtime.errors import InputError

_PACKED_SLICE_TAGS = (Tag("SliceVector"), Tag("GridFrameOffsetVector"))
_IMAGE_TYPE_TAG = Tag("ImageType")
_INTEGER_PADDING_TAGS = (Tag("PixelPaddingValue"), Tag("PixelPaddingRangeLimit"))
_FLOAT_PADDING_TAGS = (Tag("FloatPixelPaddingValue"), Tag("FloatPixelPaddingRangeLimit"))


class Pixels(NamedTuple):
    values: np.ndarray  # (frame, row, column, sample), before the rescale
    padding_value: float | None  # of all padding in `values`


def read_pixels(file: Path, shape: tuple[int, int, int]) -> Pixels:
    """Read the frames of a file, each of which has the (row, column, sample) `shape`."""
    dataset = pydicom.dcmread(file, force=True)
    is_mosaic = "MOSAIC" in to_list(get_value(dataset, _IMAGE_TYPE_TAG))
    if is_mosaic or any(tag in dataset for tag in _PACKED_SLICE_TAGS):
        raise InputError(f"{file}: packs slices into one image; convert it to NIfTI with dcm2niix")
    if "PixelData" not in dataset and "FloatPixelData" not in dataset:
        raise InputError(f"{file}: is truncated; it ends before its pixels")
    values, padding_value = decode_pixels(file, dataset), None
    photometric = dataset.get("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
    elif shape[2] == 1 and (padding_range := _read_padding_range(dataset, values.dtype)):
        padding_value = padding_range[0]
        if len(padding_range) > 1:
            values = np.where((values >= min(padding_range)) & (values <= max(padding_range)), padding_value, values)
    if photometric == "MONOCHROME1":  # stored with white as zero
        white = (0 if dataset.PixelRepresentation else 2**dataset.BitsStored) - 1
        values, padding_value = white - values, None if padding_value is None else white - padding_value
    return Pixels(values.reshape(-1, *shape), padding_value)


def _read_padding_range(dataset: Any, dtype: np.dtype) -> list[float]:
    """Return the stored padding value, followed by any range limit. The list is empty if none is declared."""
    tags = _FLOAT_PADDING_TAGS if dtype.kind == "f" else _INTEGER_PADDING_TAGS
    value, limit = (to_number(get_value(dataset, tag)) for tag in tags)
    numbers = [] if value is None else [value] if limit is None else [value, limit]
    if dtype.kind == "f" or not numbers:
        return numbers
    # Some files give these 16 bits the other signedness than their pixels.
    return np.array(numbers, np.int64).astype(np.int16 if dataset.PixelRepresentation else np.uint16).tolist()


def decode_pixels(file: Path, dataset: Any) -> np.ndarray:
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    if syntax in uid.UncompressedTransferSyntaxes or syntax == uid.RLELossless:
        return pixel_array(dataset)
    if syntax == uid.JPEGBaseline8Bit and dataset.get("SamplesPerPixel") == 3:
        return pixel_array(dataset, decoding_plugin="pillow")  # it knows when the samples are RGB and when YCbCr
    if syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes):
        return _decode_jpeg(dataset, syntax)
    raise InputError(f"{file}: its transfer syntax, {syntax.name}, is unsupported; save it uncompressed")


def _decode_jpeg(dataset: Any, syntax: uid.UID) -> np.ndarray:
    """Decode JPEG pixel data with imagecodecs, because pydicom's plug-in for lossless JPEG is under the GPL."""
    import imagecodecs

    decode: Any = imagecodecs.jpeg_decode
    if syntax in uid.JPEGLSTransferSyntaxes:
        decode = imagecodecs.jpegls_decode
    elif syntax in uid.JPEG2000TransferSyntaxes:
        decode = imagecodecs.jpeg2k_decode
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    pixels = np.stack([*map(decode, generate_frames(dataset.PixelData, number_of_frames=frame_count))])
    if dataset.get("PhotometricInterpretation") == "YBR_FULL" and syntax not in uid.JPEGTransferSyntaxes:
        return convert_color_space(pixels, "YBR_FULL", "RGB")  # only libjpeg converts it
    if not dataset.PixelRepresentation:
        return pixels
    unused_bits = 32 - dataset.BitsStored
    return pixels.astype(np.int32) << unused_bits >> unused_bits  # restores the sign
