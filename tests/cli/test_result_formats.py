"""`segment` on a DICOM series with every result format, and corrections made in any of them."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.label_legends import read_legend, write_color_table
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_label_frames, read_labels, read_volume
from fusion_engine.io.tables import write_table
from fusion_engine.io.writing import write_labels
from fusion_engine.jobs import review
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.jobs.evaluation.evaluate import evaluate_predictions
from fusion_engine.jobs.evaluation.measure import measure_labels
from fusion_engine.jobs.evaluation.report import write_report
from fusion_engine.jobs.info import describe_file
from fusion_engine.jobs.review_formats import synchronize_formats
from fusion_engine.jobs.segment import SegmentJob
from fusion_engine.runtime.errors import InputError
from tests.io.samples import make_dicom_image, save_dicom
from tests.support.files import read_table

FILES = ["series_labels.nii.gz", "series_labels.seg.nrrd", "series_seg.dcm", "series_rtstruct.dcm"]
FAST_OPTIONS = "--registration", "affine", "--method", "mv", "--threads", 1


@pytest.fixture(scope="module")
def directory(cli, cohort, tmp_path_factory):
    directory, image = tmp_path_factory.mktemp("formats"), read_volume(read_manifest(cohort / "targets.csv")[0].image)
    affine = np.diag([-1, -1, 1, 1]) @ image.grid.affine[:, [2, 1, 0, 3]]
    voxels = image.values[0, 0] - image.values.min()
    slices = (voxels * (1000 / voxels.max())).astype(np.uint16)
    images = [make_dicom_image(plane, z, affine=affine, FrameOfReferenceUID="1.2.9") for z, plane in enumerate(slices)]
    save_dicom(directory / "series", images)
    (directory / "names.csv").write_text("label,name,color\n1,Blood,#010203\n2,=Wall,red\n")
    inputs = (
        "--atlases",
        cohort / "atlases.csv",
        "--targets",
        directory / "series",
        "--label-names",
        directory / "names.csv",
    )
    formats = "--format", "RTSTRUCT", "--format", "dicom-seg,seg-nrrd", "--write-image"
    cli("segment", *inputs, "--out", directory / "run", *formats, *FAST_OPTIONS)
    return directory


@pytest.fixture
def run(directory, tmp_path):
    return shutil.copytree(directory / "run", tmp_path / "run")


def read_all_formats(run, directory):
    return [read_label_frames(run / name, image=directory / "series")[0].to_values() for name in FILES]


def test_all_formats_hold_the_same_labels_beside_the_image(directory):
    run = directory / "run"
    nifti, *others = read_all_formats(run, directory)
    assert np.unique(nifti).tolist() == [0, 1, 2, 3]
    assert all(np.array_equal(labels, nifti) for labels in others)
    image, series = read_volume(run / "series_image.nii.gz"), read_volume(directory / "series")
    assert np.array_equal(image.values, series.values)
    assert image.grid.matches(read_labels(run / FILES[0]).grid)


def test_names_reach_the_tables_and_the_colour_tables(directory):
    structures = read_table(directory / "run/structures.csv")
    assert list(structures[0]) == ["id", "label", "name", "volume_ml", "predicted_dice", "status", "message"]
    assert [(row["id"], row["name"]) for row in structures] == [
        ("series", "Blood"),
        ("series", "=Wall"),
        ("series", ""),
    ]
    labels = read_labels(directory / "run" / FILES[0])
    expected_ml = np.count_nonzero(labels.to_values() == 2) * labels.grid.voxel_volume / 1000
    assert float(structures[1]["volume_ml"]) == pytest.approx(expected_ml, abs=0.01)
    for name in ("label_colors.txt", "label_colors.ctbl"):
        legend = read_legend(directory / "run" / name)
        assert (legend.names, legend.get_color(1), legend.values) == ({1: "Blood", 2: "=Wall"}, (1, 2, 3), [1, 2, 3])


def test_dicom_formats_fail_for_other_targets_and_unknown_formats_are_refused(cli, cohort, tmp_path):
    arguments = "segment", "--atlases", cohort / "atlases.csv", "--targets", cohort / "targets.csv", "--out", tmp_path
    assert "is not DICOM" in cli(*arguments, "--format", "rtstruct", *FAST_OPTIONS, status=1).stderr
    assert "seg-nrrd" in cli(*arguments, "--format", "png", status=2).stderr


def test_saved_correction_reaches_every_format(run, directory):
    [case], values = review.list_cases(run), read_labels(run / FILES[0]).to_values()
    review.save_labels(run, case, corrected := np.where(values == 1, 0, values))
    assert all(np.array_equal(labels, corrected) for labels in read_all_formats(run, directory))


def save_renumbered_segments(run, names):
    """Replace the .seg.nrrd as an editor may: without label 1, and with 2 and 3 renumbered."""
    labels = read_labels(run / FILES[0])
    renumbered = replace(labels.replace_values({1: 0, 2: 1, 3: 2}), names=names)
    write_labels(run / FILES[1], renumbered, labels)
    return np.where(labels.to_values() == 1, 0, labels.to_values())


def test_correction_of_another_format_is_matched_by_name_and_becomes_the_atlas(run, directory, tmp_path):
    expected = save_renumbered_segments(run, {1: "=wall", 2: "label 3"})
    review.set_reviews(run, {"series": "accepted"})
    review.add_to_atlases(run, tmp_path / "more.csv")
    assert np.array_equal(read_labels(tmp_path / "more_labels/series.nii.gz").to_values(), expected)
    assert np.array_equal(read_all_formats(run, directory)[3], expected)
    assert review.list_cases(run)[0].is_edited


def test_segment_with_an_unknown_name_is_refused(run):
    before = (run / FILES[0]).read_bytes()
    save_renumbered_segments(run, {1: "=Wall", 2: "Cavity"})
    with pytest.raises(InputError, match="'Cavity' is not a label of the run"):
        review.set_reviews(run, {"series": "accepted"})
    assert (run / FILES[0]).read_bytes() == before


def test_undone_correction_is_undone_in_every_format_without_backups(run, directory):
    [case], values = review.list_cases(run), read_labels(run / FILES[0]).to_values()
    for corrected in (np.where(values == 1, 0, values), np.where(values == 2, 0, values)):
        review.save_labels(run, case, corrected)
    shutil.copyfile(directory / "run" / FILES[0], run / FILES[0])  # as a writer that gives equal bytes would
    synchronize_formats(run, [case.row], case.row.labels)
    review.set_reviews(run, {"series": "accepted"})
    assert all(np.array_equal(labels, values) for labels in read_all_formats(run, directory))
    assert not (run / "replaced-edits").exists()


def test_segments_with_equal_or_shortened_names_keep_their_values(run):
    names = {1: "muscle", 2: "muscle", 3: 'the "' + 70 * "x"}
    write_color_table(run / "label_colors.txt", LabelLegend(names))
    labels = read_labels(run / FILES[0])
    write_labels(run / FILES[1], replace(labels, names=names | {3: names[3][:64]}), labels)
    review.set_reviews(run, {})
    assert np.array_equal(read_labels(run / FILES[0]).to_values(), labels.to_values())


def test_evaluate_reads_a_run_with_several_formats(run, directory, tmp_path):
    truth = {"id": "series", "image": directory / "series", "labels": directory / "run" / FILES[3]}
    write_table(tmp_path / "truth.csv", [truth])
    [result] = evaluate_predictions(tmp_path / "truth.csv", run)
    assert [measures["dice"] for measures in result.comparison.labels.values()] == [1, 1, 1]


def test_labels_that_lack_the_edit_of_another_format_are_not_analysed(run):
    save_renumbered_segments(run, {1: "=Wall", 2: "label 3"})
    for analyse_run in (write_report, partial(measure_labels, roles=CardiacLabels())):
        with pytest.raises(InputError, match=r"seg\.nrrd was edited; run `fusion-engine review"):
            analyse_run(run)
    review.set_reviews(run, {})
    assert {row["edited"] for row in measure_labels(run, CardiacLabels())} == {"yes"}


def test_info_lists_the_structures_of_an_rtstruct_without_its_series(directory):
    assert describe_file(directory / "run" / FILES[3])["Labels"] == ["1 Blood", "2 =Wall", "3"]


def test_summary_keeps_the_segment_names_that_label_names_replaces(cohort, directory, tmp_path):
    [atlas, *_], names = read_manifest(cohort / "atlases.csv"), {1: "RV", 2: "wall", 3: "LV"}
    labels = read_labels(atlas.labels)
    write_labels(tmp_path / "a.seg.nrrd", replace(labels, names=names), labels)
    write_table(tmp_path / "atlases.csv", [{"image": atlas.image, "labels": "a.seg.nrrd"}])
    source = AtlasSource.from_paths([tmp_path / "atlases.csv"], legend_path=directory / "names.csv")
    job = SegmentJob(source, {"registration": "affine", "method": "mv"})
    [summary] = run_batch(job, read_manifest(directory / "series"), tmp_path / "run", BatchOptions())
    assert json.loads(summary["label_names"]) == {str(value): name for value, name in names.items()}
    assert [row["name"] for row in measure_labels(tmp_path / "run", CardiacLabels())] == ["Blood", "=Wall", "LV"]


def test_viewer_loads_the_edit_of_another_format(run):
    review_case = pytest.importorskip("fusion_engine.viewer.review_case")
    expected = save_renumbered_segments(run, {1: "=Wall", 2: "label 3"})
    assert np.array_equal(review_case.load_case(run, review.list_cases(run)[0]).labels.saved_values, expected)
