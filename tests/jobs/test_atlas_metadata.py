"""Segment names, partial labels and fill give one result through a manifest, a library, `register` and Python."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import fusion_engine as fe
from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.cli.experiments import open_atlases
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.io.archive import load_archive, save_archive
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_labels
from fusion_engine.io.tables import write_table
from fusion_engine.io.writing import write_image, write_labels
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.jobs.cross_validation.experiment import Experiment
from fusion_engine.jobs.cross_validation.truth import Truth
from fusion_engine.jobs.evaluation.evaluate import evaluate_predictions
from fusion_engine.jobs.fuse import fuse_files
from fusion_engine.jobs.register import RegisterJob
from fusion_engine.jobs.segment import SegmentJob
from fusion_engine.multiatlas.library_file import KIND, VERSION, load_library, write_library
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.multiatlas.stored_library import StoredLibrary
from tests.support.cohorts import FAST_OPTIONS, generate_frame
from tests.support.files import read_table

NAMES = {1: "right", 2: "wall", 3: "left"}
SWAP = {1: 3, 3: 1}
TARGET = generate_frame(9)
SETTINGS = SegmentSettings().apply_options(**FAST_OPTIONS)


def write_named_labels(path, scan, mapping):
    names = {mapping.get(value, value): name for value, name in NAMES.items()}
    write_labels(path, replace(scan.labels.replace_values(mapping), names=names), scan.image)


def pad_voxels(voxels):
    padded = voxels.copy()
    padded[:, :5] = padded[:, :, -5:] = -3024
    return padded


def save_atlases(path, atlases):
    write_library(path, StoredLibrary.from_atlases(atlases))
    return path


def segment_target(atlases):
    return fe.segment(TARGET.image.voxels, atlases, spacing=TARGET.grid.spacing, **FAST_OPTIONS)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Write a target, and four padded atlases of which two swap values, one is a slab and two annotate one label."""
    directory, rows = tmp_path_factory.mktemp("metadata"), []
    write_image(directory / "target.nii", TARGET.image.voxels, TARGET.image)
    slab = np.broadcast_to(np.arange(8)[:, None, None] < 3, TARGET.grid.shape)
    write_image(directory / "slab.nii", slab, TARGET.image)
    for index, (mask, annotated) in enumerate([("", ""), ("slab.nii", ""), ("", "left"), ("", "left")]):
        scan = generate_frame(index)
        write_image(directory / f"{index}.nii", pad_voxels(scan.image.voxels), scan.image)
        write_named_labels(directory / f"{index}.seg.nrrd", scan, SWAP if index % 2 else {})
        rows.append(
            {"image": f"{index}.nii", "labels": f"{index}.seg.nrrd", "mask": mask, "annotated_labels": annotated}
        )
    write_table(directory / "atlases.csv", rows)
    return directory


@pytest.fixture(scope="module")
def source(directory):
    return AtlasSource.from_path(directory / "atlases.csv")


@pytest.fixture(scope="module")
def expected(source):
    result = segment_target(source.path)
    assert result.label_values == [0, 1, 2, 3]
    assert np.mean(result.labels[TARGET.labels.indices == 1] == 1) > 0.6  # which most atlases do not annotate
    return result


@pytest.fixture(scope="module")
def warped_manifest(directory, source):
    job = RegisterJob(source, {"registration": "affine"})
    run_batch(job, [Row("target", directory / "target.nii")], directory / "warped", BatchOptions())
    return directory / "warped/target/atlases.csv"


def test_library_gives_result_of_manifest(source, expected, tmp_path):
    actual = segment_target(save_atlases(tmp_path / "library", source.load_scans()))
    assert np.array_equal(actual.probability(1), expected.probability(1))
    assert actual.label_names == expected.label_names == NAMES


def test_library_with_unknown_annotated_value_is_rejected(source, tmp_path):
    metadata, arrays = load_archive(save_atlases(tmp_path / "library", source.load_scans()), KIND, VERSION)
    metadata["atlases"][0]["annotated_values"] = [7]
    save_archive(tmp_path / "library", KIND, VERSION, metadata, arrays)
    with pytest.raises(fe.InputError, match="invalid annotated values"):
        load_library(tmp_path / "library")


def test_version_2_library_gets_fill_and_unannotated_labels(tmp_path, caplog):
    atlases, rows = [], []
    for index, scan in enumerate(map(generate_frame, range(3))):
        image = replace(scan.image, voxels=pad_voxels(scan.image.voxels))
        labels = scan.labels.replace_values({1: 0} if index else {}).remap_indices(scan.labels.values)
        atlases.append(replace(scan, channels=(image,), labels=labels))
        rows.append({"image": f"{index}.nii", "labels": f"{index}_labels.nii"})
        write_image(tmp_path / rows[-1]["image"], image.voxels, image)
        write_labels(tmp_path / rows[-1]["labels"], labels, image)
    write_table(tmp_path / "atlases.csv", rows)
    metadata, arrays = load_archive(
        save_atlases(tmp_path / "library", list(map(reorient_scan, atlases))), KIND, VERSION
    )
    del metadata["legend"], metadata["mirror_pairs"], metadata["added_ids"]
    for stored in metadata["atlases"]:
        del stored["annotated_values"]
    save_archive(tmp_path / "library", KIND, 2, metadata, arrays)
    labels = segment_target(tmp_path / "library").labels
    assert "run `prepare` again" in caplog.text
    assert (labels == 1).any()
    assert np.array_equal(labels, segment_target(tmp_path / "atlases.csv").labels)


def test_register_then_fuse_gives_result_of_segment(directory, warped_manifest, expected, tmp_path):
    fuse_files(directory / "target.nii", warped_manifest, tmp_path / "fused.nii", SETTINGS)
    assert np.array_equal(read_labels(tmp_path / "fused.nii").to_values(), expected.labels)
    cells = {row["id"]: row["annotated_labels"] for row in read_table(warped_manifest)}
    assert cells == {"0": "1;2;3", "1": "1;2;3", "2": "3", "3": "3"}


def test_fuse_function_takes_masks_and_annotated_labels(directory, warped_manifest, expected):
    rows = read_manifest(warped_manifest)
    arguments = directory / "target.nii", None, [row.labels for row in rows], "mv"
    partial = {"atlas_masks": [row.mask for row in rows], "annotated_labels": [row.annotated_values for row in rows]}
    assert np.array_equal(sitk.GetArrayFromImage(fe.fuse(*arguments, **partial).labels), expected.labels)
    with pytest.raises(fe.UsageError, match="annotated_labels has 1 entries, but there are 4 label maps"):
        fe.fuse(*arguments, annotated_labels=[[1]])


def test_fuse_function_matches_segments_by_name(tmp_path):
    paths = [tmp_path / f"{index}.seg.nrrd" for index in range(3)]
    for path, mapping in zip(paths, ({}, SWAP, SWAP)):
        write_named_labels(path, TARGET, mapping)
    result = fe.fuse(TARGET.image.voxels, None, paths, "mv", spacing=TARGET.grid.spacing)
    assert np.array_equal(result.labels, TARGET.labels.indices)
    assert result.label_names == NAMES


def test_run_keeps_label_names_for_evaluate(directory, source, tmp_path):
    [row] = run_batch(SegmentJob(source, FAST_OPTIONS), [Row("t", directory / "target.nii")], tmp_path, BatchOptions())
    assert json.loads(row["label_names"]) == {"1": "right", "2": "wall", "3": "left"}
    write_named_labels(tmp_path / "truth.seg.nrrd", TARGET, SWAP)
    write_table(tmp_path / "truth.csv", [{"id": "t", "labels": "truth.seg.nrrd"}])
    [result] = evaluate_predictions(tmp_path / "truth.csv", tmp_path)
    assert min(metrics["dice"] for metrics in result.comparison.labels.values()) > 0.5


def test_order_of_named_atlases_is_part_of_run_hash(source):
    reordered = replace(source, rows=tuple(replace(row, index=-row.index) for row in source.rows))
    assert reordered.hash_rows() != source.hash_rows()


def test_cross_validation_scores_only_what_atlas_annotates(source, tmp_path):
    source, folds = open_atlases(source.paths, None, None, tmp_path)
    experiment = Experiment(source, {"mv": SETTINGS}, folds, CardiacLabels(cavity=3, myocardium=2))
    slab, swapped = experiment.run_trials(source.rows[1::2], tmp_path, BatchOptions()).records
    assert (list(slab.labels), list(swapped.labels)) == ([1, 2, 3], [3])
    assert min(slab.labels[3]["dice"], swapped.labels[3]["dice"]) > 0.8
    assert np.isnan([slab.true_chambers.cavity, swapped.true_chambers.myocardium]).all()
    assert swapped.true_chambers.cavity > 0


def test_mask_around_whole_structure_keeps_its_true_volume():
    mask = np.ones(TARGET.grid.shape, bool)
    mask[:, :2] = False
    volumes = [Truth(TARGET.labels, known, None).measure_chambers(CardiacLabels(3, 2, 1)) for known in (mask, None)]
    assert volumes[0] == volumes[1]
