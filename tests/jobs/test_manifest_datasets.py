"""`manifest` on nnU-Net and Decathlon data sets."""

import json

import numpy as np
import pytest
from PIL import Image

from fusion_engine.io.atlases import load_atlases
from fusion_engine.io.manifest import read_manifest
from fusion_engine.jobs.manifest.datasets import list_dataset_images
from tests.io.samples import LABELS, VOXELS, capture_input_error, save_nifti

CASES = ("case_2", "case_0010")  # the second ends like a channel number
CHANNELS = np.stack([VOXELS, VOXELS[::-1]])
VERSION_1 = {
    "modality": {"0": "T2", "1": "ADC map"},
    "labels": {"0": "background", "1": "PZ", "2": "TZ"},
    "training": [{"image": f"./imagesTr/{case}.nii.gz", "label": f"./labelsTr/{case}.nii.gz"} for case in CASES],
    "test": ["./imagesTs/new.nii.gz"],
}
VERSION_2 = {"channel_names": {"0": "T2", "1": "ADC map"}, "labels": {"background": 0, "PZ": 1, "TZ": 2}}


def save_dataset(root, layout):
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (root / name).mkdir(parents=True)
    for stem in (*(f"imagesTr/{case}" for case in CASES), "imagesTs/new"):
        if layout == "decathlon":
            save_nifti(root / f"{stem}.nii.gz", CHANNELS)
        else:
            for index, voxels in enumerate(CHANNELS):
                save_nifti(root / f"{stem}_{index:04d}.nii.gz", voxels)
    for case in CASES:
        save_nifti(root / f"labelsTr/{case}.nii.gz", LABELS)
    (root / "imagesTr/._case_2.nii.gz").write_text("x")
    (root / "dataset.json").write_text(json.dumps(VERSION_2 if layout == "nnunet2" else VERSION_1))
    return root / "dataset.json"


@pytest.mark.parametrize("layout", ["decathlon", "nnunet1", "nnunet2"])
def test_manifest_has_channels_and_label_names(cli, tmp_path, layout):
    dataset = save_dataset(tmp_path / "data", layout)
    for source, name, options in [(dataset, "atlases.csv", []), (dataset.parent, "targets.csv", ["--test"])]:
        cli("manifest", "--images", source, "--out", tmp_path / name, *options)
    atlases = load_atlases(read_manifest(tmp_path / "atlases.csv", labelled=True))
    assert [(scan.id, scan.modalities) for scan in atlases] == [(case, ("adc_map",)) for case in CASES]
    assert np.array_equal([channel.voxels for channel in atlases[1].channels], CHANNELS)
    assert atlases[1].labels.names == {1: "PZ", 2: "TZ"}
    (target,) = read_manifest(tmp_path / "targets.csv")
    assert (target.id, target.labels, list(target.modalities)) == ("new", None, ["adc_map"])


def test_case_without_channel_is_reported_or_skipped(tmp_path):
    dataset = save_dataset(tmp_path, "nnunet2")
    (tmp_path / "imagesTr/case_2_0001.nii.gz").unlink()
    options = {"is_test": False, "out": tmp_path / "a.csv", "overwrite": False}
    assert "case_2_0001.nii.gz: no such" in capture_input_error(
        list_dataset_images, dataset, skip_unpaired=False, **options
    )
    assert [entry["id"] for entry in list_dataset_images(dataset, skip_unpaired=True, **options)] == ["case_0010"]


def test_rgb_file_holds_all_channels(tmp_path):
    for name in ("imagesTr/a_0000.png", "labelsTr/a.png"):
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (dataset := tmp_path / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate("RGB"))}))
    entries = list_dataset_images(dataset, False, False, tmp_path / "a.csv", False)
    assert entries == [{"id": "a", "image": tmp_path / "imagesTr/a_0000.png", "labels": tmp_path / "labelsTr/a.png"}]
