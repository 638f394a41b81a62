"""HDF5, CZI, LIF and ND2 files. The vendors' formats have no free writers, so the samples are minimal."""

import json
import struct
from types import SimpleNamespace
from unittest import mock

import h5py
import nd2
import numpy as np
import pytest

from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_volume
from fusion_engine.io.scans import load_channels
from fusion_engine.io.writing import get_output_extension
from tests.io.samples import capture_input_error

SCENES = np.random.default_rng(0).integers(0, 255, (2, 2, 3, 6, 7)).astype(np.uint8)  # scene, channel, z, y, x
NAMES = ("DAPI", "GFP")


def save_czi(path):
    def pack_segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    steps = {"X": 2.5e-7, "Y": 5e-7, "Z": 2e-6}
    channels = "".join(f'<Channel Id="{name}" Name="{name}"/>' for name in NAMES)
    distances = "".join(f'<Distance Id="{axis}"><Value>{step}</Value></Distance>' for axis, step in steps.items())
    xml = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels></Dimensions>"
        f"</Image></Information><Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    header_size, entries = 32 + 512, []
    content = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    for scene, channel, z in np.ndindex(SCENES.shape[:3]):
        ranges = {b"X": (0, 7), b"Y": (0, 6), b"Z": (z, 1), b"C": (channel, 1), b"S": (scene, 1)}
        entry = struct.pack("<2siqii6xi", b"DV", 0, header_size + len(content), 0, 0, len(ranges))
        entry += b"".join(struct.pack("<4siifi", axis, start, size, 0, size) for axis, (start, size) in ranges.items())
        pixels = SCENES[scene, channel, z].tobytes()
        content += pack_segment(b"ZISRAWSUBBLOCK", struct.pack("<iiq240s", 0, 0, len(pixels), entry) + pixels)
        entries.append(entry)
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, header_size + len(content), header_size, 0, 0).ljust(512, b"\0")
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + content + directory)


def save_lif(path, third_dimension_id=3):
    dimensions = "".join(
        f'<DimensionDescription DimID="{number}" NumberOfElements="{size}" Origin="0" Length="{step * (size - 1)}" '
        f'Unit="m" BitInc="0" BytesInc="{stride}"/>'
        for number, size, step, stride in [(1, 7, 2.5e-7, 1), (2, 6, 5e-7, 7), (third_dimension_id, 3, -2e-6, 42)]
    )
    channels = "".join(
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="8" NameOfMeasuredQuantity="" Min="0" Max="255" '
        f'Unit="" LUTName="Gray" IsLUTInverted="0" BytesInc="{126 * index}" BitInc="0"><ChannelProperty>'
        f"<Key>DyeName</Key><Value>{name}</Value></ChannelProperty></ChannelDescription>"
        for index, name in enumerate(NAMES)
    )
    images = "".join(
        f'<Element Name="Series{index}"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>'
        f'{dimensions}</Dimensions></ImageDescription></Image></Data><Memory Size="252" MemoryBlockID="B{index}"/>'
        "</Element>"
        for index in range(2)
    )
    xml = f'<LMSDataContainerHeader Version="2"><Element Name="a"><Children>{images}</Children></Element>'
    xml += "</LMSDataContainerHeader>"
    content = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    for index, scene in enumerate(SCENES):
        content += struct.pack("<IIBQBI", 0x70, 18, 0x2A, 252, 0x2A, 2) + f"B{index}".encode("utf-16-le")
        content += scene.tobytes()
    path.write_bytes(content)


def mock_nd2(path, monkeypatch):
    """Stand in for the library with the members that it has for a file with two positions."""
    path.write_bytes(b"\xda\xce\xbe\x0a")
    points = SimpleNamespace(points=[SimpleNamespace(name=None)] * 2)
    calibration = SimpleNamespace(axesCalibrated=(True, True, True))
    file = mock.create_autospec(nd2.ND2File, instance=True)
    file.__enter__.return_value = file
    file.configure_mock(sizes=dict(zip("PZCYX", (2, 3, 2, 6, 7))), is_rgb=False, is_legacy=False)
    file.experiment = [SimpleNamespace(type="XYPosLoop", parameters=points)]
    channels = [SimpleNamespace(channel=SimpleNamespace(name=name), volume=calibration) for name in NAMES]
    file.metadata = SimpleNamespace(channels=channels)
    file.voxel_size.return_value = 0.25, 0.5, 2
    file.asarray.side_effect = lambda position: SCENES[position].swapaxes(0, 1)[None]
    monkeypatch.setattr("nd2.ND2File", lambda path: file)


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        for index, scene in enumerate(SCENES):
            dataset = file.create_dataset(f"scenes/{index}", data=np.moveaxis(scene, 0, -1), chunks=(2, 6, 7, 1))
            dataset.attrs["axistags"] = json.dumps({"axes": [{"key": axis} for axis in "zyxc"]})
            dataset.attrs["element_size_um"] = 2, 0.5, 0.25


@pytest.mark.parametrize("extension", [".czi", ".lif", ".nd2", ".H5"])
def test_read_selected_image_with_calibration(tmp_path, monkeypatch, extension):
    savers = {".czi": save_czi, ".lif": save_lif, ".nd2": lambda path: mock_nd2(path, monkeypatch), ".H5": save_hdf5}
    savers[extension](path := tmp_path / f"a{extension}")
    assert "contains 2 images" in capture_input_error(read_volume, path)
    volume = read_volume(path, "2")
    assert np.array_equal(volume.values[0], SCENES[1]) and get_output_extension(path) == ".tif"
    assert volume.grid.spacing == pytest.approx((2e-3, 5e-4, 2.5e-4)) and volume.header.unit == "µm"
    assert volume.header.channel_names == (() if extension == ".H5" else NAMES)


@pytest.mark.parametrize(("extension", "save_file"), [(".czi", save_czi), (".lif", save_lif), (".h5", save_hdf5)])
def test_truncated_file_is_rejected(tmp_path, extension, save_file):
    save_file(path := tmp_path / f"a{extension}")
    path.write_bytes(path.read_bytes()[:-30])
    assert f"{path}: cannot be read" in capture_input_error(read_volume, path, "2")


def test_mosaic_tiles_are_not_taken_for_slices(tmp_path):
    save_lif(path := tmp_path / "a.lif", third_dimension_id=10)
    assert "has an axis 'M' of size 3" in capture_input_error(read_volume, path, "1")


def test_hdf5_file_holds_image_and_labels(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["raw"], file["label"], file["notes"] = np.moveaxis(SCENES[0, 0], 0, -1), SCENES[0, 0, 0] > 99, "text"
    scan = load_channels(Row("a", path, path, series="raw"), labelled=True)
    assert np.array_equal([channel.voxels[0] for channel in scan.channels], SCENES[0, 0])
    assert np.array_equal(scan.labels.to_values()[0], SCENES[0, 0, 0] > 99) and scan.image.header.unit is None
