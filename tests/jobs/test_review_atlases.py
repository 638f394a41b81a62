"""Accepted cases as atlases, for each kind of result. A job that copies given labels stands in for a model."""

import json
import os
from dataclasses import dataclass, field

import numpy as np
import pytest

from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.adapters import convert_to_volume
from fusion_engine.io.atlases import load_atlases
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_labels, read_volume
from fusion_engine.io.result_formats import RESULT_FORMATS, write_result
from fusion_engine.io.scans import load_frames
from fusion_engine.io.tables import write_table
from fusion_engine.io.writing import write_image, write_labels
from fusion_engine.jobs import review
from fusion_engine.jobs.batch.job import BatchOptions, Outcome, Worker
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.runtime.errors import InputError
from tests.io.samples import make_dicom_cine, save_dicom
from tests.support.files import read_table

LABELS = np.repeat(np.array([0, 1, 2, 0], np.uint8), 30).reshape(4, 5, 6)
IMAGE = convert_to_volume(np.random.default_rng(0).normal(50.0 * LABELS, 5).astype(np.float32))


@dataclass
class ConstantJob:
    extension: str = ".nii.gz"
    columns: dict = field(default_factory=dict)

    def get_settings(self):
        return {}

    def list_inputs(self):
        return []

    def list_outputs(self, row):
        return [f"{row.stem}_labels{self.extension}"]

    def load_worker(self):
        return Worker(lambda rows: self.write_row)

    def write_row(self, row, out):
        write_image(out / (name := self.list_outputs(row)[0]), LABELS, IMAGE)
        if "instances" in self.columns:
            write_image(out / self.columns["instances"], 7 * LABELS, IMAGE)
        return Outcome(columns={"labels": name} | self.columns)


def create_accepted_run(directory, job, **cells):
    write_image(directory / "image.nii.gz", IMAGE.values[0, 0], IMAGE)
    run_batch(job, [Row("a", directory / "image.nii.gz", **cells)], directory / "run", BatchOptions())
    review.set_reviews(directory / "run", {"a": "accepted"})
    return directory / "run"


def erase_second_label(run):
    review.save_labels(run, review.list_cases(run)[0], LABELS % 2)


@pytest.mark.parametrize("extension", [".ome.zarr", ".mhd", ".hdr"])
def test_result_of_several_files_is_marked_as_edited_and_copied(tmp_path, extension):
    erase_second_label(run := create_accepted_run(tmp_path, ConstantJob(extension), annotated_values=(2,)))
    assert "a_labels" in read_table(run / "summary.csv")[0]["edited"]
    review.add_to_atlases(run, tmp_path / "more.csv")
    [row] = read_manifest(tmp_path / "more.csv", labelled=True)
    assert np.array_equal(read_labels(row.labels).to_values(), LABELS % 2)
    assert row.annotated_values is None


def test_edit_with_an_old_modification_time_reaches_the_summary(tmp_path):
    run = create_accepted_run(tmp_path, ConstantJob())
    write_image(run / "a_labels.nii.gz", LABELS % 2, IMAGE)
    os.utime(run / "a_labels.nii.gz", (0, 0))
    review.set_reviews(run, {})
    assert read_table(run / "summary.csv")[0]["edited"] == "a_labels.nii.gz"


def test_copy_is_matched_by_name_with_atlases_that_number_their_segments_differently(tmp_path):
    run = create_accepted_run(tmp_path, ConstantJob(columns={"label_names": json.dumps({1: "liver", 2: "spleen"})}))
    review.add_to_atlases(run, tmp_path / "more.csv")
    labels = read_labels(run / "a_labels.nii.gz")
    swapped = labels.replace_values({1: 2, 2: 1}).with_legend(LabelLegend({1: "spleen", 2: "liver"}))
    write_labels(tmp_path / "b.seg.nrrd", swapped, labels)
    rows = [Row("b", tmp_path / "image.nii.gz", tmp_path / "b.seg.nrrd"), *read_manifest(tmp_path / "more.csv")]
    assert np.array_equal(load_atlases(rows)[1].labels.to_values(), swapped.to_values())


def test_edit_of_the_copy_is_kept_or_backed_up(tmp_path):
    run, copy_path = create_accepted_run(tmp_path, ConstantJob()), tmp_path / "more_labels/a.nii.gz"
    review.add_to_atlases(run, tmp_path / "more.csv")
    write_image(copy_path, LABELS // 2, IMAGE)
    review.add_to_atlases(run, tmp_path / "more.csv")
    assert np.array_equal(read_labels(copy_path).to_values(), LABELS // 2)
    erase_second_label(run)
    review.add_to_atlases(run, tmp_path / "more.csv")
    [backup_path] = tmp_path.glob("more_labels/replaced-edits/*/a.nii.gz")
    assert np.array_equal(read_labels(copy_path).to_values(), LABELS % 2)
    assert np.array_equal(read_labels(backup_path).to_values(), LABELS // 2)


def test_instance_ids_are_the_labels_of_a_model_with_instance_training(tmp_path):
    run = create_accepted_run(tmp_path, ConstantJob(columns={"instances": "a_instances.tif"}))
    review.add_to_atlases(run, tmp_path / "more.csv")
    assert np.array_equal(read_volume(read_manifest(tmp_path / "more.csv")[0].labels).values[0, 0], 7 * LABELS)
    erase_second_label(run)
    with pytest.raises(InputError, match="learns from object ids"):
        review.add_to_atlases(run, tmp_path / "more.csv")


def test_manifest_is_unchanged_if_its_default_ids_would_repeat(tmp_path):
    write_table(manifest := tmp_path / "atlases.csv", [{"image": "b/image.nii.gz", "labels": "b/labels.nii.gz"}])
    with pytest.raises(InputError, match=r"atlases\.csv, line 3 .* the id is repeated"):
        review.add_to_atlases(create_accepted_run(tmp_path, ConstantJob()), manifest)
    assert len(read_manifest(manifest)) == 1
    assert not (tmp_path / "atlases_labels").exists()


class FrameJob(ConstantJob):
    """Writes the labels of one frame of a DICOM cine, as NIfTI and as SEG."""

    def write_row(self, row, out):
        image = load_frames(row)[0].image
        labels = LabelMap.from_values(np.ones(image.grid.shape, np.uint8), image.grid)
        for name in ("nifti", "dicom-seg"):
            write_result(name, out / f"a{RESULT_FORMATS[name]}", [labels], image, row)
        return Outcome(columns={"labels": "a_labels.nii.gz"})


def test_edited_seg_of_one_frame_of_a_cine_gives_one_frame(tmp_path):
    row = Row("a", save_dicom(tmp_path / "series", make_dicom_cine()), frame=2)
    run_batch(FrameJob(), [row], run := tmp_path / "run", BatchOptions())
    (expected := read_labels(run / "a_labels.nii.gz").to_values())[0] = 0
    image = load_frames(row)[0].image
    write_result("dicom-seg", run / "a_seg.dcm", [LabelMap.from_values(expected, image.grid)], image, row)
    review.set_reviews(run, {})
    assert np.array_equal(read_volume(run / "a_labels.nii.gz").values[:, 0], [expected])
