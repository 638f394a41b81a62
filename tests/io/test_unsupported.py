"""Valid files that cannot be read are called unsupported, with their format and a remedy."""

import gzip

import nibabel as nib
import numpy as np
import pytest

from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_volume
from fusion_engine.io.unsupported import check_text_file
from tests.io.samples import AFFINE, VOXELS, capture_input_error, make_dicom_image, save_nifti

HDF5_PREFIX = b"\x89HDF\r\n\x1a\n" + bytes(600)
FILES = {
    "no extension": (HDF5_PREFIX, "an HDF5 file"),
    "a.mnc": (HDF5_PREFIX, "a MINC file"),
    "a.mat": (HDF5_PREFIX, "a MATLAB file"),
    "a.lof": (b"p\0\0\0", "a Leica object file"),
    "a.npy": (b"\x93NUMPY\1\0", "a NumPy file"),
    "a.vtk": (b"# vtk DataFile Version 3.0\n", "a VTK file"),
    "a.csv": (b"PK\3\4\x14\0", "a zip archive"),
    "a.nrrd.gz": (gzip.compress(b"NRRD0004"), "a compressed file"),
    "a.dat": (VOXELS.tobytes(), "a binary file"),
    "zeros.dat": (bytes(100), "a binary file"),
}


@pytest.mark.parametrize("read_file", [read_volume, read_manifest])
@pytest.mark.parametrize("name", FILES)
def test_unsupported_format_is_named(tmp_path, read_file, name):
    content, expected = FILES[name]
    (tmp_path / name).write_bytes(content)
    message = capture_input_error(read_file, tmp_path / name)
    assert message.startswith(f"{tmp_path / name}: ") and expected in message
    assert "unsupported" in message and "UTF-8" not in message


def test_directory_without_zarr_metadata_is_named(tmp_path):
    (path := tmp_path / "a.ome.zarr").mkdir()
    assert "is not a Zarr store" in capture_input_error(read_volume, path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be", "utf-32"])
def test_text_in_any_encoding_is_not_called_binary(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text("id\timage\r\né\ta.nii\r\n", encoding)
    check_text_file(path)
    path.write_bytes(path.read_bytes() + b"\1")
    if encoding not in ("utf-16", "utf-32"):  # after a byte order mark, any byte is part of a character
        assert "binary" in capture_input_error(check_text_file, path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".png"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [(HDF5_PREFIX, "HDF5"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (b"II*\0", "end in .tif")],
    ids=["hdf5", "lfs", "tiff"],
)
def test_content_of_another_format_is_named(tmp_path, suffix, content, expected):
    (path := tmp_path / f"a{suffix}").write_bytes(content)
    message = capture_input_error(read_volume, path)
    assert expected in message and "truncated" not in message


def test_truncated_dicom_with_tiff_preamble_is_not_called_tiff(tmp_path):
    dataset = make_dicom_image(VOXELS[0])
    dataset.preamble = b"II*\0".ljust(128, b"\0")
    dataset.save_as(path := tmp_path / "a.dcm", enforce_file_format=True)
    path.write_bytes(path.read_bytes()[:-20])
    assert ".tif" not in capture_input_error(read_volume, path)


def test_complex_nifti_is_unsupported(tmp_path):
    assert "unsupported" in capture_input_error(read_volume, save_nifti(tmp_path / "a.nii", VOXELS.astype("c8")))


def test_mgh_variants_are_read_or_called_unsupported(tmp_path):
    content = bytearray(nib.MGHImage(VOXELS.T, AFFINE).to_bytes())
    content[2] = 1  # the intent code of a label map
    (path := tmp_path / "a.mgh").write_bytes(gzip.compress(content))
    assert np.array_equal(read_volume(path).values[0, 0], VOXELS)
    content[23] = 6  # the data type of tensors
    path.write_bytes(content)
    assert "data type 6 is unsupported" in capture_input_error(read_volume, path)
