"""OME-Zarr in and out. ngff-zarr is the independent reader and writer."""

import subprocess
import sys

import ngff_zarr
import numpy as np
import pytest
import zarr

from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.formats import arrays, ome_zarr, ome_zarr_writer
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.overwrite import InputFiles
from fusion_engine.io.reading import read_labels, read_volume
from fusion_engine.io.registry import find_image_path, list_source_files
from fusion_engine.io.writing import get_output_extension, write_image, write_labels
from fusion_engine.runtime.errors import OutputError, UsageError
from tests.io.samples import capture_input_error, make_dicom_cine, save_dicom

VALUES = np.random.default_rng(0).integers(0, 999, (2, 3, 7, 9, 11)).astype(np.uint16)
SCALES = {"t": 250.0, "z": 2.0, "y": 0.5, "x": 0.25}
UNITS = {"t": "millisecond", "z": "micrometer", "y": "micrometer", "x": "micrometer"}


def select_axes(axes):
    return VALUES[tuple(slice(None) if axis in axes else 0 for axis in "tczyx")]


def save_ome_zarr(path, axes="czyx", version="0.5"):
    scales, units = ({axis: entries[axis] for axis in axes if axis != "c"} for entries in (SCALES, UNITS))
    translation = dict.fromkeys(scales, 0.0) | {"x": 30.0}
    image = ngff_zarr.to_ngff_image(select_axes(axes), list(axes), scales, translation, axes_units=units)
    multiscales = ngff_zarr.to_multiscales(image, [], chunks=4)
    if "c" in axes:
        window = ngff_zarr.OmeroWindow(0, 999, 0, 999)
        channels = [ngff_zarr.OmeroChannel("FFFFFF", window, name) for name in ("DAPI", "GFP", "Cy5")]
        multiscales.metadata.omero = ngff_zarr.Omero(channels)
    ngff_zarr.to_ngff_zarr(str(path), multiscales, version=version)
    return path


@pytest.mark.parametrize(("axes", "version"), [("tczyx", "0.4"), ("czyx", "0.5"), ("tyx", "0.5"), ("yx", "0.4")])
def test_result_keeps_axes_scales_and_version(tmp_path, axes, version):
    volume = read_volume(source := save_ome_zarr(tmp_path / "a.zarr", axes, version))
    assert np.array_equal(volume.values.squeeze(), select_axes(axes))
    assert volume.grid.spacing[1:] == pytest.approx((5e-4, 2.5e-4)) and volume.header.has_slice_spacing == ("z" in axes)
    assert volume.header.frame_seconds == (0.25 if "t" in axes else None)
    assert volume.header.channel_names == (("DAPI", "GFP", "Cy5") if "c" in axes else ())

    write_image(path := tmp_path / f"result{get_output_extension(source)}", volume.values[:, 0], volume)
    (image,) = ngff_zarr.from_ngff_zarr(str(path), validate=True, version=version).images
    assert "".join(image.dims) == axes.replace("c", "")
    assert np.array_equal(image.data.compute(), select_axes(image.dims))
    assert image.scale == {axis: (SCALES | {"t": 0.25})[axis] for axis in image.dims}
    assert (image.axes_units["x"], image.translation["x"]) == ("micrometer", 30)
    assert (path / ".zgroup").exists() == (version == "0.4")


def test_labels_keep_legend_and_get_overview_levels(tmp_path, monkeypatch):
    monkeypatch.setattr(ome_zarr_writer, "_MAX_OVERVIEW_SIDE", 4)
    monkeypatch.setattr(ome_zarr_writer, "_MAX_CHUNK_DEPTH", 3)
    volume = read_volume(save_ome_zarr(tmp_path / "a.zarr"))
    values, legend = VALUES[0, 0] // 400, LabelLegend({1: "nucleus"}, {1: (1, 2, 3), 2: (4, 5, 6)})
    path = tmp_path / "labels.ome.zarr"
    for written in (values + 1, values * (np.arange(7) < 3)[:, None, None]):  # the second has empty chunks
        write_labels(path, LabelMap.from_values(written, volume.grid).with_legend(legend), volume)
    labels = read_labels(path)
    assert np.array_equal(labels.to_values(), written) and labels.legend == legend
    overview = ngff_zarr.from_ngff_zarr(str(path), validate=True).images[-1]
    assert np.array_equal(overview.data.compute(), written[:, ::4, ::4]) and overview.scale == {"z": 2, "y": 2, "x": 1}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.zarr", "labels.ome.zarr"]


def test_other_directory_is_not_replaced(tmp_path):
    volume = read_volume(save_ome_zarr(tmp_path / "a.zarr", "yx"))
    (path := tmp_path / "notes.ome.zarr").mkdir()
    with pytest.raises(OutputError, match="is a directory"):
        write_image(path, volume.values[:, 0], volume)


@pytest.mark.parametrize(
    ("max_bytes", "expected_depths"), [(2**20, [4, 3]), (2 * VALUES[0, :, 0].nbytes, [2, 2, 2, 1])]
)
def test_slices_are_read_in_bounded_blocks_of_chunks(tmp_path, monkeypatch, max_bytes, expected_depths):
    path, depths, read_block = save_ome_zarr(tmp_path / "a.zarr"), [], zarr.Array.__getitem__

    def record_block(array, selection):
        depths.append(selection[1].stop - selection[1].start)
        return read_block(array, selection)

    monkeypatch.setattr(zarr.Array, "__getitem__", record_block)
    monkeypatch.setattr(arrays, "_MAX_BLOCK_BYTES", max_bytes)
    with ome_zarr.open_slices(path) as slices:
        assert np.array_equal(np.stack(list(slices), axis=1), VALUES[0])
    assert depths == expected_depths


def test_series_selects_image_of_plate(tmp_path):
    path = tmp_path / "plate.ome.zarr"
    zarr.create_group(path).create_group("B/3")
    save_ome_zarr(path / "B/3/0", "yx"), save_ome_zarr(path / "B/3/1", "zyx")
    assert "1 B/3/0\n  2 B/3/1" in capture_input_error(read_volume, path)
    for volume in (read_volume(path, "b/3/1"), read_volume(path, "2"), read_volume(path / "B/3/1")):
        assert np.array_equal(volume.values[0, 0], VALUES[0, 0])


def test_plain_array_needs_axes_beyond_three(tmp_path):
    zarr.create_array(path := tmp_path / "a.zarr", data=VALUES[0], chunks=(1, 4, 4, 4), shards=(3, 8, 12, 12))
    assert "--axes" in capture_input_error(read_volume, path)
    assert np.array_equal(read_volume(path, axes="CZYX").values[0], VALUES[0])


def test_store_is_one_image_with_hidden_metadata(tmp_path):
    path = save_ome_zarr(tmp_path / "a.ome.zarr", "yx", "0.4")
    assert [row.id for row in read_manifest(path)] == ["a"]
    files = list_source_files(path)
    assert path / ".zattrs" in files
    files[-1].write_bytes(b"corrupt")
    assert "a.ome.zarr: cannot be read" in capture_input_error(read_volume, path)
    assert "URLs are not opened" in capture_input_error(read_volume, "https://example.invalid/a.zarr")


def test_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    path = save_ome_zarr(tmp_path / "a.zarr", "yx")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(UsageError, match=r"a\.zarr needs the `zarr` extra.*pip install .*\.\[zarr\]"):
        read_volume(path)


def test_extras_are_not_imported_with_readers():
    code = "import sys, fusion_engine.io.result_formats, fusion_engine.io.label_legends; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"zarr", "h5py", "czifile", "nd2", "liffile", "pydicom", "contourpy"}.intersection(modules)


def test_store_is_an_input_if_it_or_an_image_in_it_is_read(tmp_path):
    path, other_path = (save_ome_zarr(tmp_path / name, "yx") for name in ("a.ome.zarr", "b.ome.zarr"))
    for source in (path, save_ome_zarr(path / "labels/cells", "yx")):
        InputFiles(list_source_files(source)).check_output(other_path)
        with pytest.raises(OutputError, match="is an input"):
            InputFiles(list_source_files(source)).check_output(path)


def test_any_file_of_a_store_or_a_series_selects_it(tmp_path):
    store, series = save_ome_zarr(tmp_path / "a.ome.zarr"), save_dicom(tmp_path / "series", make_dicom_cine())
    next(series.iterdir()).rename(series / "IM0001")  # scanners write no extension
    assert {find_image_path(file) for file in list_source_files(store)} == {store}
    assert {find_image_path(file) for file in series.iterdir()} == {series}
