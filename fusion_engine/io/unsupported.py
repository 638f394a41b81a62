"""Recognise files that the product does not read, so that the error names their format and a remedy."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError

_PREFIX_BYTES = 4096  # enough to tell text from binary data
_UNICODE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Control characters that no text contains, and longer runs of NUL than UTF-32 has.
_BINARY_PATTERN = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]|\x00{4}")

_EXPORT_OME_TIFF = "export it as OME-TIFF, for example with Fiji or Bio-Formats' bfconvert"
_SAVE_ARRAY = "save the image in it as TIFF or NIfTI, or pass the array to the Python API"
_CONVERT_TO_NIFTI = "convert it to NIfTI or NRRD, for example with 3D Slicer or nibabel"
_EXTRACT = "extract it, and give the files in it"


class _UnsupportedFormat(NamedTuple):
    description: str
    remedy: str
    extensions: str  # separated by spaces
    signature: bytes = b""  # a pattern for the first bytes


_FORMATS = (
    _UnsupportedFormat("a MINC file", _CONVERT_TO_NIFTI, ".mnc .mnc2 .mnc.gz"),
    _UnsupportedFormat("a MATLAB file", _SAVE_ARRAY, ".mat", rb"MATLAB \d"),
    _UnsupportedFormat("an Imaris file", _EXPORT_OME_TIFF, ".ims"),
    _UnsupportedFormat("an HDF5 file with another extension", "rename it to end in .h5", "", rb"\x89HDF\r\n"),
    _UnsupportedFormat("a NumPy file", _SAVE_ARRAY, ".npy .npz", rb"\x93NUMPY"),
    _UnsupportedFormat("an N5 store", _SAVE_ARRAY, ".n5"),
    _UnsupportedFormat("a Zeiss AxioVision file", _EXPORT_OME_TIFF, ".zvi"),
    _UnsupportedFormat("a Leica object file", "save it as LIF or OME-TIFF", ".lof .xlef"),
    _UnsupportedFormat("an Olympus file", _EXPORT_OME_TIFF, ".oib .oif .oir .vsi"),
    _UnsupportedFormat("a whole-slide image", _EXPORT_OME_TIFF, ".svs .ndpi .scn .mrxs .qptiff"),
    _UnsupportedFormat("a microscope's file", _EXPORT_OME_TIFF, ".mrc .mrcs .dm3 .dm4 .dv .ics .ids .stk"),
    _UnsupportedFormat("a VTK file", _CONVERT_TO_NIFTI, ".vtk .vti .vtp .vtu", rb"# vtk DataFile"),
    _UnsupportedFormat("a Philips PAR/REC or IMOD file", _CONVERT_TO_NIFTI, ".par .rec"),
    _UnsupportedFormat("an AFNI file", _CONVERT_TO_NIFTI, ".head .brik .brik.gz"),
    _UnsupportedFormat("an MRtrix file", "convert it to NIfTI with mrconvert", ".mif .mif.gz .mih", rb"mrtrix image"),
    _UnsupportedFormat("an Amira or GIPL file", _CONVERT_TO_NIFTI, ".am .gipl .gipl.gz"),
    _UnsupportedFormat("an Interfile or ENVI header", _CONVERT_TO_NIFTI, "", rb"(?i)!INTERFILE|ENVI\r?\n"),
    _UnsupportedFormat("a surface mesh", "export it as a label map", ".stl .obj .ply .gii"),
    _UnsupportedFormat("voxel data without a header", "give its .mhd or .nhdr header", ".raw .zraw .raw.gz"),
    _UnsupportedFormat("a video", "save its frames as a TIFF stack", ".avi .mp4 .mov .mkv"),
    _UnsupportedFormat("a raster image", "save it as PNG or TIFF", ".webp .heic .jp2 .jxl .avif .psd .tga .exr"),
    _UnsupportedFormat("a PDF document", "give the image or the table itself", ".pdf", rb"%PDF-"),
    _UnsupportedFormat("a 3D Slicer scene", "export its volumes as NRRD", ".mrb .mrml"),
    _UnsupportedFormat("a spreadsheet", 'save it as "CSV UTF-8"', ".xlsx .xls .ods .numbers"),
    _UnsupportedFormat("a zip archive", _EXTRACT, ".zip", rb"PK\x03\x04"),
    _UnsupportedFormat("an archive or a compressed file", _EXTRACT, ".tar .tgz .gz .bz2 .xz .zst .7z .rar"),
    _UnsupportedFormat("a Git LFS pointer", "fetch the data with `git lfs pull`", "", rb"version https://git-lfs"),
    _UnsupportedFormat("a web page", "download the file again", "", rb"(?i)\s*<(!doctype )?html"),
)


def check_text_file(path: Path) -> None:
    """Raise `InputError` if `path` is in an unsupported format or is binary. Text in any encoding passes."""
    check_extension(path)
    if not path.is_file():  # reading would consume a pipe
        return
    with wrap_read_errors(path), path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES)
    check_signature(path, prefix)
    if not prefix.startswith(_UNICODE_MARKS) and _BINARY_PATTERN.search(prefix):
        raise InputError(
            f"{path}: is a binary file in an unsupported format; expected a CSV table, or an image such as "
            "NIfTI, NRRD, MetaImage, DICOM, TIFF or PNG with the extension of its format"
        )


def check_extension(path: Path) -> None:
    """Raise `InputError` if the name of `path`, which has no supported extension, shows an unsupported format."""
    name = path.name.lower()
    if path.is_dir() and not name.endswith(".n5"):
        return
    for entry in _FORMATS:
        if name.endswith(tuple(entry.extensions.split())):
            raise _make_error(path, entry)


def check_signature(path: Path, prefix: bytes) -> None:
    """Raise `InputError` if `prefix`, the first bytes of `path`, shows an unsupported format."""
    for entry in _FORMATS:
        if entry.signature and re.match(entry.signature, prefix):
            raise _make_error(path, entry)


def _make_error(path: Path, entry: _UnsupportedFormat) -> InputError:
    return InputError(f"{path}: is {entry.description}, which is unsupported; {entry.remedy}")
