"""Contracts that hold for every format, and files that other programs wrote."""

import re

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from fusion_engine.core.images import LabelMap
from fusion_engine.io.reading import read_label_frames, read_labels, read_volume
from fusion_engine.io.registry import list_source_files
from fusion_engine.io.writing import write_image, write_labels
from fusion_engine.runtime.errors import InputError, OutputError, UsageError
from tests.io.samples import AFFINE, CINE, LABELS, LPS_ZYX, VOXELS, capture_input_error, read_channels, save_nifti
from tests.support.files import read_frames, read_image

MEDICAL_EXTENSIONS = [".nii", ".Nii.GZ", ".hdr", ".nrrd", ".NRRD", ".nhdr", ".mha", ".MHA", ".mhd", ".mgz"]
STACK_EXTENSIONS = [*MEDICAL_EXTENSIONS, ".mgh", ".tif", ".TIFF", ".ome.tif"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return read_image(save_nifti(tmp_path_factory.mktemp("source") / "a.nii"))


@pytest.mark.parametrize("suffix", STACK_EXTENSIONS)
@pytest.mark.parametrize("max_label", [2, 2035, 614454277])
def test_labels_round_trip(tmp_path, image, suffix, max_label):
    values = np.array([0, 1, max_label])[LABELS]
    write_labels(tmp_path / f"a{suffix}", LabelMap.from_values(values, image.grid), image)
    labels = read_labels(tmp_path / f"a{suffix}")
    assert np.array_equal(labels.to_values(), values)
    assert labels.grid.spacing == pytest.approx(image.grid.spacing)
    assert suffix not in MEDICAL_EXTENSIONS or image.grid.matches(labels.grid)
    assert sorted(tmp_path.iterdir()) == sorted(list_source_files(tmp_path / f"a{suffix}"))


@pytest.mark.parametrize("suffix", STACK_EXTENSIONS)
def test_float_frames_round_trip_with_identical_bytes(tmp_path, image, suffix):
    frames = np.stack([VOXELS / 7, VOXELS / 9]).astype("f4")
    for directory in "ab":
        write_image(tmp_path / directory / f"a{suffix}", frames, image)
    assert np.array_equal([f.voxels for f in read_frames(tmp_path / "a" / f"a{suffix}")], frames)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()


@pytest.mark.parametrize("suffix", [*STACK_EXTENSIONS, ".png", ".bmp", ".pgm"])
def test_2d_round_trip(tmp_path, suffix):
    image_2d = read_image(save_nifti(tmp_path / "flat.nii", VOXELS[0], np.diag([-2, -3, 1, 1])))
    write_image(tmp_path / f"a{suffix}", LABELS[2:3], image_2d)
    labels = read_labels(tmp_path / f"a{suffix}")
    assert np.array_equal(labels.to_values(), LABELS[2:3])
    assert suffix not in MEDICAL_EXTENSIONS or image_2d.grid.matches(labels.grid)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_files_interoperate_with_simpleitk(tmp_path, image, suffix):
    write_image(tmp_path / f"ours{suffix}", VOXELS, image)
    itk_image = sitk.ReadImage(tmp_path / f"ours{suffix}")
    assert np.array_equal(sitk.GetArrayFromImage(itk_image), VOXELS)
    assert np.allclose(itk_image.TransformIndexToPhysicalPoint((3, 2, 1)), (LPS_ZYX @ [1, 2, 3, 1])[:3])
    sitk.WriteImage(itk_image, tmp_path / f"theirs{suffix}", useCompression=True)
    reread = read_image(tmp_path / f"theirs{suffix}")
    assert np.array_equal(reread.voxels, VOXELS) and reread.grid.matches(image.grid)


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
def test_simpleitk_frames_and_channels_round_trip(tmp_path, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(CINE, isVector=False), path := tmp_path / f"a{suffix}")
    assert np.array_equal([frame.voxels for frame in read_frames(path)], CINE)
    write_image(path, CINE, read_frames(path)[0])
    itk_image = sitk.GetArrayFromImage(sitk.ReadImage(path))
    assert np.array_equal(itk_image, CINE)
    sitk.WriteImage(sitk.GetImageFromArray(np.moveaxis(CINE, 0, -1), isVector=True), path)
    assert np.array_equal([channel.voxels for channel in read_channels(path)], CINE)


def test_read_handwritten_metaimage_header(tmp_path):
    (tmp_path / "my scan.raw").write_bytes(b"a maker's header" + VOXELS.astype(">i2").tobytes())
    lines = ["NDims = 3", "DimSize = 7 8 5", "ElementType = MET_SHORT", "ElementSize = 1 2 3"]
    lines += ["Position = 4 5 6", "ElementByteOrderMSB = True", "HeaderSize = -1"]
    (path := tmp_path / "a.mhd").write_text("\r\n".join([*lines, "ElementDataFile = my scan.raw\n"]))
    image, itk_image = read_image(path), sitk.ReadImage(path)
    assert np.array_equal(image.voxels, VOXELS)
    assert np.array_equal(sitk.GetArrayFromImage(itk_image), VOXELS)
    assert image.grid.spacing[::-1] == itk_image.GetSpacing() == (1, 2, 3)
    assert image.grid.affine[:3, 3].tolist() == [4, 5, 6]


def test_read_compressed_metaimage_without_declared_size(tmp_path, image):
    write_image(path := tmp_path / "a.mha", VOXELS, image)
    content, replacement_count = re.subn(rb"CompressedDataSize = \d+\n", b"", path.read_bytes())
    path.write_bytes(content)
    assert replacement_count == 1 and np.array_equal(read_image(path).voxels, VOXELS)


def test_metaimage_name_with_percent_sign_round_trips(tmp_path, image):
    write_image(path := tmp_path / "a%2Fb.mhd", VOXELS, image)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a%2Fb.mhd", "a%2Fb.zraw"]
    assert np.array_equal(read_image(path).voxels, VOXELS)


def test_read_freesurfer_mgz(tmp_path):
    nib.save(nib.MGHImage(VOXELS.T, AFFINE), tmp_path / "a.mgz")
    image = read_image(tmp_path / "a.mgz")
    assert np.array_equal(image.voxels, VOXELS)
    assert np.allclose(image.grid.affine, LPS_ZYX, atol=1e-4)


def test_read_nrrd_in_ras_and_microns(tmp_path):
    fields = {"space": "RAS", "space units": ["um"] * 3, "space origin": AFFINE[:3, 3] * 1000}
    fields["space directions"] = AFFINE[:3, :3].T * 1000
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T, fields)
    assert np.allclose(read_image(tmp_path / "a.nrrd").grid.affine, LPS_ZYX)


def test_read_merges_slicer_segmentation_layers(tmp_path):
    fields = {"kinds": ["list", "domain", "domain", "domain"], "space": "left-posterior-superior"}
    fields["space directions"] = np.vstack([np.full(3, np.nan), np.eye(3)])
    for index in range(2):
        segment = {"ID": f"s{index}", "Layer": str(index), "LabelValue": "1"}
        fields |= {f"Segment{index}_{key}": value for key, value in segment.items()}
    layers, path = np.stack([LABELS.T == 1, LABELS.T == 2]).astype("u1"), tmp_path / "a.seg.nrrd"
    nrrd.write(str(path), layers, fields)
    assert np.array_equal(read_labels(path).to_values(), LABELS)
    nrrd.write(str(path), layers[[0, 0]], fields)
    assert "segments overlap" in capture_input_error(read_labels, path)


def test_label_frames_share_values(tmp_path):
    first, second = read_label_frames(save_nifti(tmp_path / "a.nii", np.stack([LABELS, LABELS * 4])))
    assert first.values.tolist() == second.values.tolist() == [0, 1, 2, 4, 8]
    assert np.array_equal(second.to_values(), LABELS * 4)


@pytest.mark.parametrize("suffix", [*STACK_EXTENSIONS, ".png"])
@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.5, 0.9])
def test_read_rejects_truncated_file(tmp_path, suffix, kept_fraction):
    noise = np.random.default_rng(0).integers(0, 255, (1 if suffix == ".png" else 4, 50, 50), "u1")
    path = tmp_path / f"a{suffix}"
    write_image(path, noise, read_image(save_nifti(tmp_path / "source.nii", noise)))
    data_path = list_source_files(path)[-1]
    data_path.write_bytes(data_path.read_bytes()[: int(data_path.stat().st_size * kept_fraction)])
    assert str(tmp_path / "a.") in capture_input_error(read_image, path)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".mhd"])
def test_read_rejects_truncated_uncompressed_file(tmp_path, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), path := tmp_path / f"a{suffix}")
    data_path = list_source_files(path)[-1]
    data_path.write_bytes(data_path.read_bytes()[:-10])
    assert "truncated" in capture_input_error(read_image, path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz", ".tif", ".png"])
def test_read_rejects_bit_flip_in_compressed_voxels(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 20, (1, 80, 80), "u1")
    path = tmp_path / f"a{suffix}"
    write_image(path, noise, read_image(save_nifti(tmp_path / "source.nii", noise)))
    content = (data_path := list_source_files(path)[-1]).read_bytes()
    for index in range(700, len(content) - 200, 200):
        data_path.write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
        assert "corrupt" in (message := capture_input_error(read_image, path)) or "truncated" in message


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_read_rejects_header_without_data_file(tmp_path, image, suffix):
    write_image(path := tmp_path / f"a{suffix}", VOXELS, image)
    list_source_files(path)[1].unlink()
    assert "is missing" in capture_input_error(read_image, path)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.nrrd", "NRRD0004\ntype: uint8\ndimension: 3\nsizes: {0} {0} {0}\nencoding: raw\n\nabc"),
        ("a.mha", "NDims = 3\nDimSize = {0} {0} {0}\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"),
    ],
)
def test_read_rejects_oversized_declared_shape(tmp_path, name, header):
    (tmp_path / name).write_text(header.format(50000))
    assert "over the limit" in capture_input_error(read_image, tmp_path / name)
    (tmp_path / name).write_text(header.format(1000))
    assert "truncated" in capture_input_error(read_image, tmp_path / name)


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha", ".mgh", ".tif", ".ome.tif"])
@settings(max_examples=40)
@given(st.dictionaries(st.integers(0, 360), st.integers(0, 255), min_size=1, max_size=4))
def test_corrupt_header_gives_image_or_input_error(tmp_path_factory, image, suffix, changes):
    write_image(path := tmp_path_factory.getbasetemp() / f"damaged{suffix}", VOXELS, image)
    content = bytearray(path.read_bytes())
    for index, byte in changes.items():
        content[index] = byte
    path.write_bytes(content)
    try:
        assert np.isfinite(read_image(path).grid.affine).all()
    except InputError as error:
        assert str(path) in str(error)


def test_unknown_and_unsuitable_formats_are_rejected(tmp_path, image):
    (tmp_path / "a.zvi").write_bytes(b"ZISRAWFILE")
    assert "a Zeiss AxioVision file, which is unsupported" in capture_input_error(read_image, tmp_path / "a.zvi")
    with pytest.raises(UsageError, match="must end in"):
        write_image(tmp_path / "a.jpg", LABELS, image)
    with pytest.raises(OutputError, match=r"a\.png: a raster image stores one slice"):
        write_image(tmp_path / "a.png", LABELS, image)
    assert [file.name for file in tmp_path.iterdir()] == ["a.zvi"]


BALL_EXTENSIONS = [".nrrd", "_gz.nrrd", "_bz2.nrrd", "_gz_lineskip.nrrd", ".nhdr", ".nii.gz"]
PUBLIC_FILES = [
    ("nibabel/anatomical.nii", "33×41×25", (2, 2, 2), "LAS", 284166082),
    ("nibabel/functional.nii", "17×21×3×20", (4, 4, 8), "LAS", 77913290.363),
    ("nibabel/example4d.nii.gz", "128×96×24×2", (2, 2, 2.199999), "LAS", 101985356),
    ("nibabel/example_nifti2.nii.gz", "32×20×12×2", (2, 2, 2.199999), "LAS", 6926802),
    ("nibabel/reoriented_anat_moved.nii", "21×26×22", (4, 4, 4), "RAS", 32739769.449),
    ("nibabel/resampled_anat_moved.nii", "17×21×3", (4, 4, 8), "LAS", 7749957.099),
    ("nibabel/standard.nii.gz", "4×5×7", (1, 3, 2), "RAS", 7650),
    ("pynrrd/test2d_ascii.nrrd", "3×9×1", (1.0458, 2, 1), "LPS", 378),
    ("pynrrd/test_simple4d_raw.nrrd", "1×1×1", (1.5, 1.5, 1), "RAS", 0.76903426),
    *(
        (f"pynrrd/BallBinary30x30x30{suffix}", "30×30×30", (1, 1, 1), "LPS", 3682296)
        for suffix in [*BALL_EXTENSIONS, "_byteskip_minus_one.nhdr"]
    ),
]


@pytest.mark.parametrize(("name", "size", "spacing", "axes", "expected_sum"), PUBLIC_FILES)
def test_read_public_files(find_data_set, name, size, spacing, axes, expected_sum):
    volume = read_volume(find_data_set("formats") / name)
    assert volume.shape_text == size
    assert volume.grid.spacing[::-1] == pytest.approx(spacing, 1e-4)
    assert "".join(nib.aff2axcodes(volume.grid.affine, ("RL", "AP", "IS"))[::-1]) == axes
    assert np.nansum(volume.values, dtype=float) == pytest.approx(expected_sum, 1e-6)


def test_read_rejects_1d_file(find_data_set):
    assert "one dimension" in capture_input_error(read_volume, find_data_set("formats") / "pynrrd/test1d_ascii.nrrd")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_equal_itk_color_channels_read_as_gray(tmp_path, suffix):
    gray = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
    sitk.WriteImage(sitk.GetImageFromArray(np.stack([gray] * 3, -1)), tmp_path / f"a{suffix}")
    assert np.array_equal(read_image(tmp_path / f"a{suffix}").voxels, gray)
