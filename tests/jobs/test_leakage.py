"""A person is never segmented from their own labels, with or without a `subject` column."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import fusion_engine as fe
from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.cli.experiments import open_atlases
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_labels
from fusion_engine.io.writing import write_image
from fusion_engine.jobs import prepare
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.jobs.cross_validation.experiment import Experiment
from fusion_engine.jobs.cross_validation.folds import assign_folds
from fusion_engine.jobs.cross_validation.subjects import infer_subjects
from fusion_engine.jobs.register import RegisterJob
from fusion_engine.jobs.segment import SegmentJob
from fusion_engine.jobs.synthetic_data import write_cohort
from fusion_engine.multiatlas import preparation
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.settings import SegmentSettings
from tests.support.cohorts import FAST_OPTIONS, generate_frame, generate_frames
from tests.support.files import read_table

TARGET = generate_frame(0)


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    """Return manifests of three people at ED and ES by their optional columns, and one without person 0."""
    directory = tmp_path_factory.mktemp("leakage")
    cohorts = {
        "plain": generate_frames(range(3)),
        "subject": generate_frames(range(3), subject=True),
        "phase": generate_frames(range(3), has_phase=True),
        "both": generate_frames(range(3), subject=True, has_phase=True),
        "others": generate_frames([1, 2]),
    }
    return {name: write_cohort(directory / f"{name}.csv", scans) for name, scans in cohorts.items()}


def segment_voxels(voxels, atlases, **options):
    return fe.segment(voxels, atlases, spacing=TARGET.grid.spacing, **options)


@pytest.mark.parametrize("columns", ["plain", "subject"])
def test_copy_is_segmented_without_its_person(manifests, columns, caplog):
    copy = np.rint(3 * TARGET.image.voxels).astype(np.int16)
    expected = segment_voxels(copy, manifests["others"], **FAST_OPTIONS)
    assert "same image" not in caplog.text
    assert np.array_equal(segment_voxels(copy, manifests[columns], **FAST_OPTIONS).labels, expected.labels)
    assert "same image as atlas 0_ED; left out of its own atlases: 0_ED, 0_ES" in caplog.text


def test_register_excludes_person_and_logs_atlas_count(manifests, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = read_manifest(manifests["plain"])[:1]
    job = RegisterJob(AtlasSource.from_path(manifests["plain"]), {"registration": "affine"})
    run_batch(job, rows, tmp_path, BatchOptions())
    assert {row["id"] for row in read_table(tmp_path / "0_ED/atlases.csv")} == {"1_ED", "1_ES", "2_ED", "2_ES"}
    assert "registration of 4 atlases" in caplog.text


def test_copy_in_one_row_excludes_person_for_all_rows_of_subject(manifests, tmp_path):
    write_image(tmp_path / "visit.nii", generate_frame(5).image.voxels, TARGET.image)
    rows = [replace(read_manifest(manifests["plain"])[0], subject="x"), Row("b", tmp_path / "visit.nii", subject="x")]
    for name in ("plain", "others"):
        run_batch(
            SegmentJob(AtlasSource.from_path(manifests[name]), FAST_OPTIONS), rows, tmp_path / name, BatchOptions()
        )
    actual, expected = (read_labels(tmp_path / name / "b_labels.nii.gz").indices for name in ("plain", "others"))
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("atlas_count", "phases", "expected_indices"),
    [(4, ["other", "ES"], {0, 1}), (2, ["ED"], {0}), (2, ["ED", "ES"], set()), (1, ["ED"], set())],
)
def test_at_least_one_atlas_remains(atlas_count, phases, expected_indices, caplog):
    library = Library.from_atlases(generate_frames(range(2), subject=True)[:atlas_count], {})
    frames = [generate_frame(9) if phase == "other" else generate_frame(0, phase) for phase in phases]
    assert library.exclude_target(frames).excluded_indices == expected_indices
    assert ("no other person has an atlas" in caplog.text) == (atlas_count < 4)


def test_prepare_holds_out_frames_of_one_acquisition_together(manifests, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "train_library", lambda library, atlases, folds, *_: (library, {"folds": folds}))
    report = prepare.run_preparation(AtlasSource.from_path(manifests["phase"]), tmp_path / "library", None, 0, False)
    assert report["folds"] == [1, 1, 2, 2, 3, 3]


def test_fuse_keeps_atlas_that_is_target():
    scans = [TARGET, generate_frame(1)]
    result = fe.fuse(TARGET.image.voxels, [s.image.voxels for s in scans], [s.labels.indices for s in scans], "pb")
    assert np.mean(result.labels == TARGET.labels.indices) > 0.995


def test_subject_argument_that_can_match_nothing_is_rejected(manifests):
    with pytest.raises(fe.UsageError, match="since no atlas has a subject"):
        segment_voxels(TARGET.image.voxels, manifests["plain"], subject="0")


def test_subject_column_of_targets_works_without_atlas_subjects(manifests, caplog):
    library = AtlasSource.from_path(manifests["others"]).load_library()
    assert not library.exclude_target([generate_frame(0, subject=True)]).excluded_indices
    assert "no atlas has a subject" in caplog.text


@pytest.mark.parametrize(("columns", "declared_columns"), [("plain", "subject"), ("phase", "both")])
def test_cross_validation_scores_do_not_depend_on_subject_column(manifests, tmp_path, columns, declared_columns):
    def compute_scores(name):
        source, folds = open_atlases([manifests[name]], None, None, tmp_path / name)
        experiment = Experiment(source, {"mv": SegmentSettings().apply_options(**FAST_OPTIONS)}, folds, CardiacLabels())
        return experiment.run_trials(source.rows[:2], tmp_path / name, BatchOptions()).compute_scores("mv")

    assert compute_scores(columns) == compute_scores(declared_columns)


def test_unpaired_phases_without_subject_are_rejected(manifests):
    rows = read_manifest(manifests["phase"])
    with pytest.raises(fe.InputError, match=r"phase.csv, line 2 .* 1_ES has ES.*`subject` column"):
        infer_subjects([rows[0], *rows[3:]])
    assert infer_subjects(rows[::2]) == rows[::2]


def test_rows_of_one_cine_file_are_one_subject(tmp_path):
    write_image(tmp_path / "cine.nii", np.stack([generate_frame(seed).image.voxels for seed in (0, 1)]), TARGET.image)
    rows = [Row(f"frame{number}", tmp_path / "cine.nii", frame=number) for number in (1, 2)]
    assert [row.subject for row in infer_subjects(rows)] == ["frame1", "frame1"]


def test_rescaled_frame_of_cine_shares_its_fold(manifests, tmp_path):
    frames = [generate_frame(9).image.voxels, 2 * TARGET.image.voxels + 5]
    write_image(tmp_path / "cine.nii", np.stack(frames), TARGET.image)
    folds = assign_folds([*read_manifest(manifests["subject"]), Row("cine", tmp_path / "cine.nii", subject="9")], None)
    assert folds == {"0": 1, "9": 1, "1": 2, "2": 3}
