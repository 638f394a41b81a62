import lzma
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile

from fusion_engine.core.volume import SliceStream
from fusion_engine.jobs.info import describe_file

RELEASED = Path(__file__).parents[1] / "compatibility" / "c5fb8f5"


def extract_released(name, directory):
    (directory / name).write_bytes(lzma.decompress((RELEASED / f"{name}.xz").read_bytes()))
    return directory / name


def test_image_is_described_in_lps_with_x_first(cli, tmp_path):
    labels = np.zeros((4, 5, 6, 2), np.int16)
    labels[1, 1, 1] = 44
    nibabel.Nifti1Image(labels, np.diag([1, 2, 3, 1])).to_filename(tmp_path / "labels.nii")
    lines = [" ".join(line.split()) for line in cli("info", tmp_path / "labels.nii").stdout.splitlines()]
    expected = ["Size (x, y, z) 4 × 5 × 6", "Voxel size 1 × 2 × 3 mm", "x, y, z point to R, A, S", "Labels 0", "44"]
    assert set(expected) < set(lines)


@pytest.mark.parametrize(("axes", "frames", "channels"), [("TYX", "3", 1), ("CYX", False, 3)])
def test_axes_decide_how_a_stack_is_read(tmp_path, axes, frames, channels):
    tifffile.imwrite(tmp_path / "a.tif", np.arange(3 * 7 * 8).reshape(3, 7, 8) / 2, photometric="minisblack")
    description = describe_file(tmp_path / "a.tif", axes=axes)
    assert (description["Frames"], description["Channels"], description["Size (x, y)"]) == (frames, channels, "8 × 7")
    assert (description["Voxel size"], description["Labels"]) == ("not calibrated", False)


def test_released_library_and_model_are_described(tmp_path):
    library = describe_file(extract_released("hearts.library", tmp_path))
    assert (library["Content"], len(library["Labels"])) == ("atlas library, format version 2", 3)
    model = describe_file(extract_released("kb_two_channels.model", tmp_path))
    assert (model["Content"], model["Method"], model["Channels"]) == ("model, format version 1", "KernelBoost", 2)


def test_manifest_lists_its_missing_files(tmp_path):
    (tmp_path / "a.csv").write_text("image,phase\na.nii,ed\n")
    description = describe_file(tmp_path / "a.csv")
    assert description["Phases"] == "ED (1)"
    assert "a.nii" in description["Unreadable files"][0]


def test_truncated_archive_is_an_error(cli, tmp_path):
    path = extract_released("kb_two_channels.model", tmp_path)
    path.write_bytes(path.read_bytes()[:100])
    assert str(path) in cli("info", path, status=1).stderr


def test_stack_is_described_without_holding_it_in_memory(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", np.arange(5, dtype=np.uint8).repeat(56).reshape(5, 7, 8))
    monkeypatch.delattr(SliceStream, "read_volume")
    description = describe_file(tmp_path / "a.tif")
    assert (description["Values"], description["Labels"]) == ("uint8, from 0 to 4", list("01234"))
