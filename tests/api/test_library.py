"""`fe.Library`, `Result.save`, `fe.register`, `fe.evaluate` and `fe.measure` give the results of the commands."""

import pickle
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import fusion_engine as fe
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_label_frames, read_labels
from fusion_engine.io.writing import write_labels
from fusion_engine.jobs.synthetic_data import write_cohort
from tests.io.samples import make_dicom_image, save_dicom
from tests.support.cohorts import FAST_OPTIONS, generate_frame
from tests.support.files import read_table

ATLASES = [generate_frame(seed) for seed in range(3)]
TARGET = generate_frame(7)
SPACING = TARGET.grid.spacing
NAMES = {1: "right ventricle", 2: "myocardium", 3: "left ventricle"}
FAST_ARGUMENTS = "--registration", "affine", "--method", "mv", "--threads", 1


def to_array(image):
    return sitk.GetArrayFromImage(image if isinstance(image, sitk.Image) else sitk.ReadImage(image))


def to_simpleitk(array):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(SPACING[::-1])
    return image


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("library")
    write_cohort(directory / "atlases.csv", ATLASES)
    write_cohort(directory / "targets.csv", [replace(TARGET, id="target")])
    return directory


@pytest.fixture(scope="module")
def target_row(files):
    return read_manifest(files / "targets.csv")[0]


@pytest.fixture(scope="module")
def library(files):
    return fe.Library.from_manifest(files / "atlases.csv", label_names=NAMES, **FAST_OPTIONS)


@pytest.fixture(scope="module")
def result(library, target_row):
    return library.segment(target_row.image)


@pytest.fixture(scope="module")
def run(cli, files):
    cli("segment", "--atlases", "atlases.csv", "--targets", "targets.csv", "--out", "out", *FAST_ARGUMENTS, cwd=files)
    return files / "out"


def test_library_segment_equals_command(result, run):
    [summary] = read_table(run / "summary.csv")
    assert np.array_equal(to_array(result.labels), to_array(run / "target_labels.nii.gz"))
    assert (result.status, str(result.predicted_dice or "")) == (summary["status"], summary.get("predicted_dice", ""))
    assert {label: row["name"] for label, row in result.structures.items()} == result.label_names == NAMES
    assert result.structures[3]["volume_ml"] == pytest.approx(fe.measure(result)[3]["volume_ml"], rel=1e-3)
    assert "80×80×8 voxels; labels 1 right ventricle, 2 myocardium" in repr(result)


def test_library_reads_atlases_once_and_applies_options_per_call(tmp_path, result, target_row):
    library = fe.Library.from_manifest(write_cohort(tmp_path / "atlases.csv", ATLASES), **FAST_OPTIONS)
    for path in (tmp_path / "cohort").iterdir():
        path.unlink()
    expected = to_array(result.labels)
    assert not np.array_equal(to_array(library.segment(target_row.image, atlas_count=1).labels), expected)
    assert np.array_equal(to_array(library.segment(target_row.image).labels), expected)
    assert np.array_equal(to_array(pickle.loads(pickle.dumps(library)).segment(target_row.image).labels), expected)


def test_from_images_equals_manifest_and_copies_arrays(result):
    images, labels = [scan.image.voxels.copy() for scan in ATLASES], [scan.labels.indices.copy() for scan in ATLASES]
    library = fe.Library.from_images(images, labels, spacing=SPACING, **FAST_OPTIONS)
    for array in (*images, *labels):
        array[:] = 0
    assert np.array_equal(library.segment(TARGET.image.voxels, spacing=SPACING).labels, to_array(result.labels))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": ["a", "b", "a"]}, "'a' is repeated"),
        ({"subjects": ["a"]}, "subjects has 1 entries"),
        ({"spacing": [SPACING] * 2}, "spacing has 2 entries"),
        ({"direction": (1, 0, 0, 1)}, "direction must be 9 numbers"),
        ({"direction": np.diag(SPACING)}, "columns of length 1"),
        ({"label_names": ["a", "b"]}, "label_names must be"),
    ],
)
def test_from_images_rejects_invalid_arguments(arguments, message):
    with pytest.raises(fe.UsageError, match=message):
        fe.Library.from_images([s.image.voxels for s in ATLASES], [s.labels.indices for s in ATLASES], **arguments)


def test_prepare_equals_command_and_survives_saving(cli, files, library, target_row, tmp_path):
    prepared = library.prepare("fast", training_steps=0)
    assert library.expected_dice is None and "not prepared" in repr(library)
    prepared.save(tmp_path / "python.library")
    (tmp_path / "fast.toml").write_text('registration = "affine"\nmethod = "mv"\n')
    arguments = "--preset", "fast", "--training-steps", 0, "--settings", "fast.toml", "--threads", 1
    cli("prepare", "--atlases", files / "atlases.csv", "--out", "command.library", *arguments, cwd=tmp_path)
    loaded, expected = (fe.Library.load(tmp_path / f"{name}.library") for name in ("python", "command"))
    assert loaded.expected_dice == expected.expected_dice > 0.5 and loaded.label_names == NAMES
    results = [each.segment(target_row.image) for each in (prepared, loaded, expected)]
    assert len({(each.predicted_dice, to_array(each.labels).tobytes()) for each in results}) == 1


def test_add_atlases_joins_library_and_manifest(library, files):
    joined = library.add_atlases(files / "targets.csv")
    assert (len(library), joined.atlas_ids, joined.label_names) == (3, [*library.atlas_ids, "target"], NAMES)


def test_array_with_direction_and_origin_equals_image(library, result, tmp_path):
    image = to_simpleitk(TARGET.image.voxels)
    image.SetOrigin(result.labels.GetOrigin())
    image = sitk.DICOMOrient(image, "AIR")
    geometry = {"spacing": image.GetSpacing()[::-1], "direction": image.GetDirection(), "origin": image.GetOrigin()}
    library.segment(to_array(image), **geometry).save(tmp_path / "labels.nii.gz")
    saved = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "labels.nii.gz"), "LPS")
    assert np.array_equal(to_array(saved), to_array(result.labels))
    np.testing.assert_allclose(saved.GetOrigin(), result.labels.GetOrigin(), atol=1e-4)


@pytest.mark.parametrize("name", ["labels.nii.gz", "labels.seg.nrrd", "labels.mha", "labels.tif"])
def test_save_writes_edited_labels_with_spacing(name, tmp_path):
    result = fe.fuse(TARGET.image.voxels, None, [TARGET.labels.indices], "mv", spacing=SPACING, label_names=NAMES)
    result.labels[0, :2] = 3
    result.save(tmp_path / name)
    saved = read_labels(tmp_path / name)
    assert np.array_equal(saved.to_values(), result.labels) and saved.grid.spacing == pytest.approx(SPACING)
    assert saved.names == (NAMES if name.endswith(".seg.nrrd") else {})


@pytest.mark.parametrize(("name", "modality"), [("seg.dcm", "SEG"), ("a_rtstruct.dcm", "RTSTRUCT")])
def test_save_writes_dicom_that_refers_to_target_series(name, modality, tmp_path):
    pixels, labels = TARGET.image.voxels[:3].astype(np.uint16), TARGET.labels.indices[:3]
    tags = {"FrameOfReferenceUID": "1.2.3", "StudyInstanceUID": "1.2.4", "Modality": "MR"}
    (tmp_path / "series").mkdir()
    save_dicom(tmp_path / "series", [make_dicom_image(plane, z, **tags) for z, plane in enumerate(pixels)])
    result = fe.fuse(tmp_path / "series", None, [labels], "mv")
    result.save(tmp_path / name)
    assert pydicom.dcmread(tmp_path / name).Modality == modality
    assert np.array_equal(read_label_frames(tmp_path / name, None, tmp_path / "series")[0].to_values(), labels)
    assert fe.evaluate(result, tmp_path / name)[2]["dice"] == 1
    with pytest.raises(fe.UsageError, match="refers to the source series"):
        fe.fuse(pixels, None, [labels], "mv").save(tmp_path / name)


def test_save_never_replaces_input(library, result, files, target_row):
    for path in (target_row.image, read_manifest(files / "atlases.csv")[0].labels):
        with pytest.raises(fe.OutputError, match="is an input"):
            result.save(path)
    with pytest.raises(fe.OutputError, match="is an input"):
        library.save(files / "atlases.csv")
    with pytest.raises(fe.UsageError, match=r"must end in \.dcm"):
        result.save(files / "labels.nii.gz", "rtstruct")


@pytest.mark.parametrize("command", ["evaluate", "measure"])
def test_table_equals_command(command, cli, result, run, target_row, tmp_path):
    if command == "evaluate":
        table, inputs = (
            fe.evaluate(result.labels, target_row.labels),
            ["--truth", "../targets.csv", "--predictions", "."],
        )
    else:
        table, inputs = fe.measure(result.labels), ["target_labels.nii.gz"]
    cli(command, *inputs, "--out", tmp_path / "table.csv", cwd=run)
    rows = read_table(tmp_path / "table.csv")
    assert list(table) == [int(row["label"]) for row in rows] == [1, 2, 3]
    for cells, row in zip(table.values(), rows):
        assert len(cells) > 2 and cells == pytest.approx({column: float(row[column]) for column in cells})


def test_evaluate_takes_spacing_from_either_label_map(result, target_row):
    expected = fe.evaluate(result.labels, target_row.labels)
    assert fe.evaluate(result.labels, TARGET.labels.indices) == expected
    assert fe.evaluate(to_array(result.labels), target_row.labels) == expected


def test_measure_lists_frames_of_cine_and_computes_function():
    cine = np.stack([TARGET.labels.indices, generate_frame(7, "ES").labels.indices])
    volumes = [np.count_nonzero(frame == 3) * np.prod(SPACING) / 1000 for frame in cine]
    cavity = fe.measure(cine, spacing=SPACING)[3]
    assert (cavity["frame"], cavity["volume_ml"]) == ([1, 2], pytest.approx(volumes))
    function = fe.measure(cine, spacing=SPACING, cavity=3, myocardium=2)
    assert function["ef_percent"] == pytest.approx(100 * (1 - volumes[1] / volumes[0]))


@pytest.mark.parametrize("has_labels", [True, False])
def test_register_transform_warps_atlas_onto_target(has_labels):
    target, atlas, labels = map(to_simpleitk, (TARGET.image.voxels, ATLASES[0].image.voxels, ATLASES[0].labels.indices))
    registration = fe.register(target, atlas, labels if has_labels else None)
    warped = sitk.Resample(labels, target, registration.transform, sitk.sitkNearestNeighbor, 0, sitk.sitkUInt8, True)
    assert fe.evaluate(labels, TARGET.labels.indices)[3]["dice"] < 0.7
    assert fe.evaluate(warped, TARGET.labels.indices)[3]["dice"] > 0.85
    if has_labels:
        assert fe.evaluate(warped, registration.labels)[3]["dice"] > 0.97
    else:
        assert registration.labels is None


def test_cine_result_is_saved_and_measured_by_frame(library, tmp_path):
    cine = np.stack([generate_frame(7, "ES").image.voxels, TARGET.image.voxels])
    result = library.segment(cine, spacing=SPACING, registration="dense")  # affine cannot follow a contraction
    result.save(tmp_path / "cine.nii.gz")
    assert (result.ed_frame, result.es_frame) == (2, 1) and "2 frames" in repr(result)
    assert np.array_equal(to_array(tmp_path / "cine.nii.gz"), result.labels)
    assert fe.measure(result)[3]["volume_ml"] == pytest.approx(fe.measure(tmp_path / "cine.nii.gz")[3]["volume_ml"])


def test_evaluate_matches_the_segments_of_a_result_by_name(tmp_path, files):
    row = read_manifest(files / "atlases.csv")[0]
    labels = replace(read_labels(row.labels), names=NAMES)
    write_labels(tmp_path / "atlas.seg.nrrd", labels, labels)
    library = fe.Library.from_images([row.image], [tmp_path / "atlas.seg.nrrd"], label_names={1: "RV"}, **FAST_OPTIONS)
    (result := library.segment(row.image)).save(tmp_path / "result.nii")
    swapped = read_labels(tmp_path / "result.nii").replace_values({1: 3, 3: 1})
    write_labels(tmp_path / "truth.seg.nrrd", replace(swapped, names=NAMES | {1: NAMES[3], 3: NAMES[1]}), swapped)
    scores = fe.evaluate(result, tmp_path / "truth.seg.nrrd")
    assert [(row["name"], row["dice"]) for row in scores.values()] == [(NAMES[value], 1) for value in (3, 2, 1)]
