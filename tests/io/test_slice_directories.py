import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage

from fusion_engine.io.reading import read_volume
from fusion_engine.io.writing import get_output_extension
from tests.io.samples import capture_input_error

TCZYX = np.random.default_rng(0).integers(0, 255, (2, 2, 4, 6, 5), np.uint8)
ZYX = TCZYX[0, 0]


def save_slices(directory, names, planes=ZYX):
    for name, plane in zip(names, planes):
        PIL.Image.fromarray(plane).save(directory / f"{name}.png")
    return directory


@pytest.mark.parametrize(
    "names",
    [
        ["s8", "S9", "s10", "s11"],
        ["0", "5", "10", "15"],
        [f"well_B3_field2_z{z}" for z in range(4)],
        [f"patient7_{z:03}" for z in range(4)],
        [f"frame{z}" for z in range(4)],
        [f"A{z + 98}" for z in range(4)],
    ],
)
def test_numbered_files_are_one_stack(tmp_path, caplog, names):
    for junk_name in (".DS_Store", "._s1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / junk_name).write_bytes(b"\0\5\x16\7")
    volume = read_volume(save_slices(tmp_path, names))
    assert np.array_equal(volume.values, ZYX[None, None]) and volume.header.axes == "ZYX"
    assert not volume.header.has_slice_spacing
    assert "read as one stack (4 Z)" in caplog.text
    assert get_output_extension(tmp_path) == ".tif"


@pytest.mark.parametrize(
    ("template", "axes", "index"),
    [
        ("img_z{z:03}_ch{c:02}", None, np.s_[:1]),
        ("img_t{t}_z{z}", None, np.s_[:, :1]),
        ("s_C00{c}Z00{z}T00{t}", None, np.s_[:]),
        ("img_channel{c}_position0_time{t}_z{z}", "ZCYX", np.s_[:]),
        ("img_{z}_ch{c}", "ZCYX", np.s_[:1]),
        ("img_ch{c}", None, np.s_[:1, :, :1]),
    ],
)
def test_named_numbers_become_axes(tmp_path, template, axes, index):
    expected = TCZYX[index]
    names = [template.format(t=t, c=c, z=z) for t, c, z in np.ndindex(expected.shape[:3])]
    save_slices(tmp_path, names, expected.reshape(-1, 6, 5))
    assert np.array_equal(read_volume(tmp_path, axes=axes).values, expected)


@pytest.mark.parametrize(("prefix", "axes", "expected"), [("t", None, "TYX"), ("s", "TYX", "TYX"), ("t", "ZYX", "ZYX")])
def test_single_number_may_count_time(tmp_path, prefix, axes, expected):
    volume = read_volume(save_slices(tmp_path, [f"{prefix}{index}" for index in range(4)]), axes=axes)
    assert volume.header.axes == expected and np.array_equal(volume.values[0, 0], ZYX)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["s1", "s2", "s4", "s5"], "a slice is missing: the numbers jump from 2 to 4"),
        (["t0_z0", "t1_z0", "t3_z0"], "a time point is missing"),
        (["z0_ch0", "z0_ch1", "z1_ch0"], "no file has channel 1 and slice 1"),
        (["s1", "s01", "s2"], "s01.png and s1.png have the same number"),
        (["img_1_1", "img_1_2", "img_2_1", "img_2_2"], "vary in 2 numbers"),
        (["s1_z1", "s1_z2", "s2_z1", "s2_z2"], "the one after 's' is not understood"),
        (["s1", "s2", "s1_mask", "s2_mask"], "mixes files named s# and s#_mask"),
        (["s1", "s2", "s3", "overview"], "mixes files named s# and overview"),
    ],
)
def test_incomplete_or_mixed_stack_is_rejected(tmp_path, names, expected):
    assert expected in capture_input_error(read_volume, save_slices(tmp_path, names))


@pytest.mark.parametrize(
    "names",
    [
        ["well_B1", "well_B3"],
        ["well_b1", "well_b2", "well_b3"],
        ["plate1_A01", "plate1_A02"],
        ["C01", "C02"],
        ["A1", "B1"],
        ["Pos0", "Pos1"],
        ["field1_z1", "field1_z2", "field2_z1", "field2_z2"],
        ["control", "treated"],
    ],
)
@pytest.mark.parametrize("axes", [None, "ZYX"])
def test_separate_fields_are_never_one_stack(tmp_path, names, axes):
    message = capture_input_error(read_volume, save_slices(tmp_path, names), axes=axes)
    assert "separate images" in message and f"fusion-engine manifest --images {tmp_path}" in message


def test_unequal_slices_are_rejected(tmp_path):
    def save_tiff(name, pixels, pixel_size=0.5):
        metadata = {"unit": "um", "spacing": 3}
        tifffile.imwrite(tmp_path / name, pixels, imagej=True, resolution=(1 / pixel_size,) * 2, metadata=metadata)

    save_tiff("s1.tif", ZYX[0])
    save_tiff("s2.tif", ZYX[1])
    volume = read_volume(tmp_path)
    assert volume.header.has_slice_spacing and volume.grid.spacing == pytest.approx((3e-3, 5e-4, 5e-4))
    save_tiff("s3.tif", ZYX[2, 1:])
    assert "s3.tif has 5×5 pixels" in capture_input_error(read_volume, tmp_path)
    save_tiff("s3.tif", ZYX[2], pixel_size=2)
    assert "s3.tif has 5×6 pixels of 0.002 mm" in capture_input_error(read_volume, tmp_path)


def create_fields(slice_sigma):
    """Return four noisy images with a common shading, whose structure extends over `slice_sigma` of them."""
    rng = np.random.default_rng(0)
    structure = ndimage.gaussian_filter(rng.normal(size=(4, 192, 192)), (slice_sigma, 4, 4))
    return (90 + 20 * structure / structure.std() + np.arange(192) / 3 + rng.normal(0, 5, structure.shape)).astype("u1")


@pytest.mark.parametrize("prefix", ["img", "", "plate_s"])
def test_numbered_files_with_unrelated_content_are_separate_images(tmp_path, prefix):
    names = [f"{prefix}{index}" for index in range(4)]
    message = capture_input_error(read_volume, save_slices(tmp_path, names, create_fields(0)))
    assert "unrelated images" in message and "fusion-engine manifest" in message
    for axes in "ZYX", "TYX":
        assert read_volume(tmp_path, axes=axes).header.axes == axes
    for planes in create_fields(0.7), (create_fields(0) > 150).view(np.uint8):  # a stack; a label map
        assert np.array_equal(read_volume(save_slices(tmp_path, names, planes)).values[0, 0], planes)


def test_named_slices_may_be_unrelated(tmp_path):
    assert read_volume(save_slices(tmp_path, [f"img_z{z}" for z in range(4)], create_fields(0))).grid.shape[0] == 4
