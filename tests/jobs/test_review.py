import shutil

import numpy as np
import pytest

from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_labels
from fusion_engine.io.tables import write_table
from fusion_engine.jobs import review
from fusion_engine.runtime.errors import InputError, UsageError
from tests.support.files import read_table

FAST_OPTIONS = "--registration", "affine", "--method", "mv", "--threads", 1


def run_segment(cli, cohort, out, *options):
    inputs = "--atlases", cohort / "atlases.csv", "--targets", cohort / "targets.csv"
    return cli("segment", *inputs, "--out", out, *FAST_OPTIONS, *options)


@pytest.fixture(scope="module")
def original_run(cli, cohort, tmp_path_factory):
    run_segment(cli, cohort, out := tmp_path_factory.mktemp("run"))
    return out


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


def get_case(directory, case_id):
    return next(case for case in review.list_cases(directory) if case.row.id == case_id)


def erase_label(directory, case_id):
    case = get_case(directory, case_id)
    values = read_labels(case.row.labels).to_values()
    review.save_labels(directory, case, corrected := np.where(values == 1, 0, values))
    return corrected


def read_cells(directory, column):
    return [row.get(column, "") for row in read_table(directory / "summary.csv")]


def test_cases_are_listed_suspect_first(run):
    rows = read_table(run / "summary.csv")
    rows[0]["predicted_dice"], rows[1]["predicted_dice"], rows[2]["predicted_dice"] = "0.9", "0.8", "0.95"
    rows[0]["status"], rows[1]["status"], rows[2]["status"] = "ok", "ok", "suspect"
    write_table(run / "summary.csv", rows)
    assert [case.row.id for case in review.list_cases(run)] == ["011_ED", "010_ES", "010_ED"]


@pytest.mark.parametrize("has_records", [True, False])
def test_edit_and_decision_reach_the_summary(run, has_records):
    if not has_records:
        shutil.rmtree(run / ".fusion-engine")
    corrected = erase_label(run, "010_ES")
    review.set_reviews(run, {"010_ES": "accepted", "011_ED": "rejected"})
    assert np.array_equal(read_labels(run / "010_ES_labels.nii.gz").to_values(), corrected)
    assert read_cells(run, "id") == ["010_ED", "010_ES", "011_ED"]
    assert read_cells(run, "review") == ["", "accepted", "rejected"]
    assert read_cells(run, "edited") == ["", "010_ES_labels.nii.gz", ""]
    assert (get_case(run, "010_ES").is_edited, get_case(run, "010_ED").is_edited) == (True, False)


def test_decision_survives_a_resume_but_not_the_replacement_of_its_labels(cli, cohort, run):
    erase_label(run, "010_ES")
    review.set_reviews(run, {"010_ED": "accepted", "010_ES": "accepted"})
    run_segment(cli, cohort, run)
    assert read_cells(run, "review") == ["accepted", "accepted", ""]
    run_segment(cli, cohort, run, "--overwrite")
    assert read_cells(run, "review") == ["accepted", "", ""]


def test_invalid_reviews_change_nothing(run):
    before = (run / "summary.csv").read_bytes()
    with pytest.raises(UsageError, match="no case with the id 'x'"):
        review.set_reviews(run, {"010_ED": "accepted", "x": "accepted"})
    with pytest.raises(InputError, match="has the shape"):
        review.save_labels(run, get_case(run, "010_ED"), np.zeros((3, 3), np.uint8))
    with pytest.raises(InputError, match="no case has the review"):
        review.add_to_atlases(run, run / "more.csv")
    assert (run / "summary.csv").read_bytes() == before


def test_accepted_cases_become_atlases_with_their_own_copy(cli, run, tmp_path):
    result = cli("review", run, "--accept", "010_ES", "--reject", "010_ED", "--add-to", tmp_path / "more.csv")
    assert "rejected" in result.stdout
    [row] = read_manifest(tmp_path / "more.csv", labelled=True)
    assert (row.id, row.subject, row.phase, row.labels.parent) == ("010_ES", "010", "ES", tmp_path / "more_labels")
    corrected = erase_label(run, "010_ES")
    assert not np.array_equal(read_labels(row.labels).to_values(), corrected)
    review.add_to_atlases(run, tmp_path / "more.csv")
    assert read_manifest(tmp_path / "more.csv") == [row]
    assert np.array_equal(read_labels(row.labels).to_values(), corrected)


def test_existing_manifest_keeps_its_text_and_delimiter(run, tmp_path):
    text = "\ufeffMy atlases\nLabels;Image;Notes;Subject\nl.nii;i.nii;checked;1"
    (manifest := tmp_path / "atlases.csv").write_text(text)
    review.set_reviews(run, {"011_ED": "accepted"})
    review.add_to_atlases(run, manifest)
    assert manifest.read_text().startswith(text + "\n")
    row = read_manifest(manifest)[1]
    assert (row.subject, row.image, row.labels.exists()) == ("011", get_case(run, "011_ED").row.image, True)


def test_case_that_conflicts_with_an_atlas_is_refused(run, tmp_path):
    write_table(manifest := tmp_path / "atlases.csv", [{"id": "011_ed", "image": "i.nii", "labels": "l.nii"}])
    review.set_reviews(run, {"011_ED": "accepted"})
    with pytest.raises(InputError, match="has the image or the id of 011_ED"):
        review.add_to_atlases(run, manifest)
    assert len(read_manifest(manifest)) == 1
