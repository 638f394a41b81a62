"""The registry of image formats, and detection of the format of a path.

To add a format, write a module in `formats/` and add one entry to `FORMATS`.
"""

import importlib
import os
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from fusion_engine.io.unsupported import check_extension, check_signature, check_text_file
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError


class Format(NamedTuple):
    """An image format, implemented by the module `formats/<name>.py`.

    The module defines `read_volume(path)`, `write_slices(path, slices)` unless the format is read-only, and the
    functions that the fields below name. Extensions are in lower case.
    """

    name: str
    extensions: tuple[str, ...] = ()  # of single files that are read and written
    paired_extensions: tuple[str, ...] = ()  # header and voxels in two files: `list_companions(path)`
    read_only_extensions: tuple[str, ...] = ()  # lossy, or too complex to write
    output_extension: str = ""  # for the results of a source that is read-only
    supports_streaming: bool = False  # `open_slices(path, axes)`
    supports_axes: bool = False  # `open_slices(path, axes, series)` applies both, and replaces `read_volume`
    supports_series: bool = False  # `read_volume(path, series)`
    supports_itk_rules: bool = False  # `read_volume(path, follows_itk)`, to ignore what ITK ignores
    is_multi_file: bool = False  # a file of any extension may name others: `list_companions(path)`
    is_slice_format: bool = False  # a directory of such files is one stack

    @property
    def writable_extensions(self) -> tuple[str, ...]:
        return self.extensions + self.paired_extensions

    def import_module(self) -> ModuleType:
        """Import the format's module. This happens on first use, because most modules import a large library."""
        return importlib.import_module(f"fusion_engine.io.formats.{self.name}")


_DICOM = Format(
    "dicom", read_only_extensions=(".dcm", ".dicom", ".ima"), output_extension=".nii.gz", supports_series=True
)
_SLICE_DIRECTORY = Format("slices", output_extension=".tif", supports_streaming=True, supports_axes=True)
_ZARR = Format("ome_zarr", (".ome.zarr",), (), (".zarr",), ".ome.zarr", supports_streaming=True, supports_axes=True)
FORMATS = (
    Format(
        "nifti",
        (".nii.gz", ".nii"),
        (".hdr", ".img", ".hdr.gz", ".img.gz"),
        supports_streaming=True,
        supports_itk_rules=True,
    ),
    Format("nrrd", (".seg.nrrd", ".nrrd"), (".nhdr",), supports_itk_rules=True),
    Format("metaimage", (".mha",), (".mhd",), supports_itk_rules=True),
    Format("mgh", (".mgz", ".mgh")),
    Format(
        "tiff",
        (".ome.tif", ".ome.tiff", ".ome.btf", ".tif", ".tiff", ".btf"),
        read_only_extensions=(".lsm", ".companion.ome"),
        output_extension=".tif",
        supports_streaming=True,
        supports_axes=True,
        supports_itk_rules=True,
        is_multi_file=True,
        is_slice_format=True,
    ),
    Format("raster", (".png", ".bmp", ".pgm"), (), (".gif", ".jpg", ".jpeg"), ".png", is_slice_format=True),
    _ZARR,
    Format("hdf5", (), (), (".h5", ".hdf5", ".hdf"), ".tif", supports_streaming=True, supports_axes=True),
    Format("czi", (), (), (".czi",), ".tif", supports_streaming=True, supports_axes=True),
    Format("lif", (), (), (".lif",), ".tif", supports_streaming=True, supports_axes=True),
    Format("nd2", (), (), (".nd2",), ".tif", supports_streaming=True, supports_axes=True),
    _DICOM,
    _SLICE_DIRECTORY,
)
FORMATS_BY_EXTENSION = {
    suffix: entry for entry in FORMATS for suffix in entry.writable_extensions + entry.read_only_extensions
}
_EXTENSION_PATTERN = re.compile(f"(?ai)({'|'.join(map(re.escape, FORMATS_BY_EXTENSION))})\\Z")
ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray", ".zattrs")
DICOM_MAGIC, DICOM_MAGIC_OFFSET = b"DICM", 128
_NIFTI_HEADER_BYTES = 348
_SIGNATURES = {
    ".nii": rb".{344}n\+1\0|.{4}n\+2\0",
    ".nrrd": rb"NRRD000",
    ".mha": rb"ObjectType *=",
    ".tif": rb"II[*+]\0|MM\0[*+]",
    ".png": rb"\x89PNG",
    ".jpg": rb"\xff\xd8\xff",
    ".czi": rb"ZISRAWFILE",
    ".nd2": rb"\xda\xce\xbe\x0a",
    ".h5": rb"\x89HDF\r\n",
    ".dcm": rb".{128}DICM",
}


def get_extension(path: Path) -> str:
    """Return the image extension in the case that the name uses, such as ".Nii.gz", or "" if there is none."""
    match = _EXTENSION_PATTERN.search(path.name)  # the leftmost match is the longest
    return match[0] if match else ""


def strip_extension(path: Path) -> str:
    """Return the file name without its image extension."""
    return path.name.removesuffix(get_extension(path))


def get_format(path: Path) -> Format | None:
    """Look up the format by extension, without opening the file."""
    return FORMATS_BY_EXTENSION.get(get_extension(path).lower())


def get_format_name(path: Path) -> str | None:
    return entry.name if (entry := get_format(path)) else None


def is_paired(path: Path) -> bool:
    """Return whether the extension is that of a header with a separate data file, or of such a data file."""
    return (entry := get_format(path)) is not None and get_extension(path).lower() in entry.paired_extensions


def is_slice_file(path: Path) -> bool:
    return (entry := get_format(path)) is not None and entry.is_slice_format


def supports_color(path: Path) -> bool:
    """Return whether `write_slices` for the format of `path` accepts RGB slices, and a palette."""
    return is_slice_file(path) and get_extension(path).lower() != ".pgm"


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is a directory with Zarr metadata. A part of a store, such as a label image, is one."""
    return any((path / name).is_file() for name in ZARR_METADATA_NAMES)


def find_image_path(file: Path) -> Path:
    """Return the OME-Zarr store or the DICOM series that `file` is part of, or else `file`, as for a file dialog."""
    if store := next((parent for parent in file.parents if get_format_name(parent) == _ZARR.name), None):
        return store
    return file.parent if detect_format(file) is _DICOM else file


def is_image(path: Path) -> bool:
    """Return whether `path` is read as an image, which every directory is."""
    with wrap_read_errors(path):
        return path.is_dir() or get_format(path) is not None or _is_dicom(path)


def detect_format(path: Path) -> Format:
    """Detect the format of a file or directory from its extension and, for DICOM, its content."""
    if path.is_dir():
        if is_zarr_store(path) or get_format(path) is _ZARR:
            return _ZARR
        check_extension(path)
        has_slices = any(map(is_slice_file, list_visible_files(path)))
        return _SLICE_DIRECTORY if has_slices and not _contains_dicom(path) else _DICOM
    entry = get_format(path)
    if (entry is None or entry.name == "nifti") and _is_dicom(path):  # DICOM files have any extension, also .img
        return _DICOM
    if entry is None:
        if path.name in ZARR_METADATA_NAMES:
            raise InputError(f"{path}: is the metadata of a Zarr store; give its directory")
        check_text_file(path)
        raise InputError(f"{path}: its format is unsupported; expected one of {', '.join(FORMATS_BY_EXTENSION)}")
    return entry


def check_content(path: Path) -> None:
    """Raise `InputError` if the file `path`, which could not be read, is in another format than its name says."""
    if not path.is_file() or get_extension(path).lower() in ("", ".img"):  # raw voxels can start with any bytes
        return
    with wrap_read_errors(path), path.open("rb") as file:
        prefix = file.read(_NIFTI_HEADER_BYTES)
    extensions = [extension for extension, signature in _SIGNATURES.items() if re.match(signature, prefix, re.DOTALL)]
    if detect_format(path) in map(FORMATS_BY_EXTENSION.get, extensions):  # a DICOM file can also be a valid TIFF
        return
    check_signature(path, prefix)
    if extensions:
        raise InputError(f"{path}: has the content of a {extensions[0]} file; rename it to end in {extensions[0]}")


def list_source_files(path: Path) -> list[Path]:
    """List the files that reading `path` may open. Errors are left for the reader to report."""
    with suppress(InputError), wrap_read_errors(path):
        if is_zarr_store(path):  # whose metadata may be hidden files
            files = (file for file in path.rglob("*") if file.name in ZARR_METADATA_NAMES or not is_hidden(file.name))
            return sorted(filter(Path.is_file, files))
        if path.is_dir():
            return list_visible_files(path, recursive=True)
        entry = get_format(path)
        if entry and (entry.is_multi_file or is_paired(path)) and detect_format(path) is entry:
            return [path, *entry.import_module().list_companions(path)]
    return [path]


def list_visible_files(directory: Path, recursive: bool = False) -> list[Path]:
    """List a directory's files in sorted order, without hidden and system files (.DS_Store, ._x, __MACOSX)."""
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if recursive and not is_hidden(name)]
        paths += [Path(parent, name) for name in names if not is_hidden(name)]
    return sorted(paths)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _contains_dicom(directory: Path) -> bool:
    return any(_is_dicom(file) for file in list_visible_files(directory, recursive=True) if not is_slice_file(file))


def _is_dicom(path: Path) -> bool:
    if not path.is_file():  # reading would consume a pipe
        return False
    with path.open("rb") as file:
        return file.read(DICOM_MAGIC_OFFSET + len(DICOM_MAGIC))[DICOM_MAGIC_OFFSET:] == DICOM_MAGIC
