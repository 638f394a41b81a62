"""DICOM SEG and RTSTRUCT, in as labels and out as results. plastimatch and dciodvfy are the independent checks."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.imaging.conversion import to_image
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_label_frames, read_labels, read_volume
from fusion_engine.io.result_formats import RESULT_FORMATS, check_result_format, write_result
from fusion_engine.io.scans import load_frames, load_scan
from tests.io.enhanced_dicom import make_enhanced_dicom, make_item
from tests.io.samples import (
    AFFINE,
    PATIENT,
    RAS,
    capture_input_error,
    make_dicom_cine,
    make_dicom_image,
    save_dicom,
    save_nifti,
)

DICOM_FORMATS = ("dicom-seg", "rtstruct")
VOXELS = np.random.default_rng(0).integers(1, 999, (2, 6, 15, 13)).astype(np.uint16)  # a frame ends within a byte
LABELS = np.zeros(VOXELS.shape[1:], np.uint16)
LABELS[1:3, 1:12, 1:11] = 4
LABELS[1:3, 3:10, 3:9] = 0  # a hole
LABELS[1, 5:8, 5:7] = 4  # an island in it
LABELS[2, 4:9, 4:8] = LABELS[4, 12:, :3] = LABELS[4, 0, 12] = 300
LEGEND = LabelLegend({4: "Rückenmark"}, {4: (10, 200, 30), 300: (255, 0, 255)})
AXIAL = RAS @ np.array([[1.25, 0, 0, -10], [0, 1.5, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1]])
TILTED = AXIAL + np.array([[0, 0, 0, 0], [0, 0, 1.0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
AFFINES = {"axial": AXIAL, "oblique": AFFINE, "reversed": AFFINE @ np.diag([1, -1, 1, 1]), "tilted": TILTED}
TAGS = {"FrameOfReferenceUID": "1.2.9", "Modality": "CT", "StudyDate": "20200102", "BodyPartExamined": "NECK"}


def require_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


def save_series(directory, affine=AXIAL, **tags):
    images = [make_dicom_image(pixels, z, affine=affine, **TAGS | tags) for z, pixels in enumerate(VOXELS[0])]
    return Row("case", save_dicom(directory, images))


def save_result(name, row, labels=LABELS, legend=LEGEND):
    scans = load_frames(row)
    frames = [LabelMap.from_values(frame, scans[0].grid) for frame in labels.reshape(-1, *LABELS.shape)]
    write_result(name, path := row.image.parent / f"case{RESULT_FORMATS[name]}", frames, scans[0].image, row, legend)
    return path


def load_values(row, path, **changes):
    scans = load_frames(replace(row, labels=path, **changes), labelled=True)
    return np.stack([scan.labels.to_values() for scan in scans]).squeeze()


def edit_file(path, edit):
    dataset = pydicom.dcmread(path)
    edit(dataset)
    dataset.save_as(path)
    return path


@pytest.fixture
def row(tmp_path):
    return save_series(tmp_path / "series")


@pytest.mark.parametrize("geometry", AFFINES)
@pytest.mark.parametrize("name", [*DICOM_FORMATS, "seg-nrrd"])
def test_result_round_trips_with_legend(tmp_path, name, geometry):
    row = save_series(tmp_path / "series", AFFINES[geometry])
    path = save_result(name, row)
    labels = load_scan(replace(row, labels=path), labelled=True).labels
    assert np.array_equal(labels.to_values(), LABELS)
    assert labels.legend == read_legend(path) == LEGEND
    alone = read_labels(path)  # an RTSTRUCT finds its series in its directory
    assert alone.grid.matches(labels.grid) and np.array_equal(alone.to_values(), LABELS)


@pytest.mark.parametrize("name", DICOM_FORMATS)
def test_empty_result_round_trips(row, name):
    assert not load_values(row, save_result(name, row, 0 * LABELS, None)).any()


@pytest.mark.parametrize("name", DICOM_FORMATS)
def test_result_is_repeatable_and_its_uids_follow_its_content(row, name):
    content = (path := save_result(name, row)).read_bytes()
    first = pydicom.dcmread(path)
    assert save_result(name, row).read_bytes() == content
    second = pydicom.dcmread(save_result(name, row, LABELS[::-1]))
    assert first.SOPInstanceUID != second.SOPInstanceUID and first.SeriesInstanceUID != second.SeriesInstanceUID


@pytest.mark.parametrize("name", RESULT_FORMATS)
def test_only_dicom_results_have_patient_tags(tmp_path, name):
    row = save_series(tmp_path / "series", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë")
    path = save_result(name, row)
    if name in DICOM_FORMATS:
        dataset = pydicom.dcmread(path)
        assert (dataset.PatientName, dataset.PatientID) == ("Müller^Zoë", PATIENT["PatientID"])
        assert (dataset.StudyInstanceUID, dataset.FrameOfReferenceUID) == ("1.2.3", "1.2.9")
    else:
        image = sitk.ReadImage(path)
        metadata = " ".join(map(image.GetMetaData, image.GetMetaDataKeys()))
        assert not any(text in metadata for text in ("ller", "1.2.3", PATIENT["PatientID"], str(tmp_path)))


def test_frames_and_contours_refer_to_their_source_images(tmp_path):
    row = save_series(tmp_path / "series", AFFINE)
    sources = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, row.image.iterdir())}
    seg = pydicom.dcmread(save_result("dicom-seg", row))
    for groups, mask in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        source = sources[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        z = next(z for z, pixels in enumerate(VOXELS[0]) if np.array_equal(pixels, source.pixel_array))
        value = (4, 300)[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient
        assert np.array_equal(mask, LABELS[z] == value)
    for contour in pydicom.dcmread(save_result("rtstruct", row)).ROIContourSequence[0].ContourSequence:
        source = sources[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        normal = np.cross(*np.reshape(source.ImageOrientationPatient, (2, 3)))
        offsets = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)) - source.ImagePositionPatient
        assert np.abs(offsets @ normal).max() < 1e-3


@pytest.mark.parametrize("layout", ["classic", "series per slice", "enhanced"])
def test_cine_round_trips_by_source_image(tmp_path, layout):
    if layout == "enhanced":
        timing = lambda frame, z: {  # noqa: E731
            "CardiacSynchronizationSequence": make_item(NominalCardiacTriggerDelayTime=40 * frame)
        }
        images = [make_enhanced_dicom(VOXELS, timing)]
    else:
        images = make_dicom_cine(VOXELS, lambda z: 7 + z * (layout != "classic"))
    row = Row("case", save_dicom(tmp_path / "series", images))
    cine_labels = np.stack([LABELS, LABELS[::-1]])
    path = save_result("dicom-seg", row, cine_labels)
    assert np.array_equal(load_values(row, path), cine_labels)
    assert np.array_equal(read_volume(path).values[:, 0], cine_labels)
    assert "an RTSTRUCT holds one" in capture_input_error(check_result_format, "rtstruct", row)
    for name in DICOM_FORMATS:
        path = save_result(name, replace(row, frame=2))
        assert np.array_equal(load_values(row, path), [0 * LABELS, LABELS])


@pytest.mark.parametrize("name", DICOM_FORMATS)
def test_labels_are_placed_on_permuted_nifti_image(tmp_path, row, name):
    path = save_result(name, row)
    flip = np.array([[1, 0, 0, 0], [0, -1, 0, 14], [0, 0, 1, 0], [0, 0, 0, 1]])
    image = save_nifti(tmp_path / "image.nii", VOXELS[0, :, ::-1].T.copy(), (AXIAL @ flip)[:, [2, 1, 0, 3]])
    assert np.array_equal(read_label_frames(path, image=image)[0].to_values(), LABELS[:, ::-1].T)


@pytest.mark.parametrize("name", DICOM_FORMATS)
def test_labels_of_another_image_are_rejected(tmp_path, row, name):
    path = save_result(name, row)
    other = save_series(tmp_path / "other", FrameOfReferenceUID="1.2.8", SeriesInstanceUID="1.2.7")
    assert "does not belong to" in capture_input_error(load_values, other, path)
    for z_shift, z_scale in [(1.5, 1), (300, 1)]:
        affine = AXIAL @ np.diag([1, 1, z_scale, 1])
        affine[2, 3] += z_shift
        image = save_nifti(tmp_path / "shifted.nii", VOXELS[0], affine)
        assert "on which it was drawn" in capture_input_error(load_values, Row("case", image), path)
    assert "is not an image" in capture_input_error(to_image, read_volume(path))


def test_contours_of_thicker_slices_are_rejected(tmp_path, row):
    path = save_result("rtstruct", row, LABELS[[1] * 6])
    image = save_nifti(tmp_path / "thin.nii", VOXELS.reshape(12, 15, 13), AXIAL @ np.diag([1, 1, 0.5, 1]))
    assert "one in 2 slices" in capture_input_error(load_values, Row("case", image), path)


def test_dicom_formats_need_identifiable_dicom_images(tmp_path):
    row = Row("case", save_nifti(tmp_path / "image.nii"))
    check_result_format("seg-nrrd", row)
    assert "is not DICOM" in capture_input_error(check_result_format, "dicom-seg", row)
    row = save_series(tmp_path / "series", SOPInstanceUID="1.2.5")
    assert "distinct instance UIDs" in capture_input_error(check_result_format, "rtstruct", row)


def test_overlapping_structures_need_selection(tmp_path, row):
    box = np.zeros_like(LABELS)
    box[1:4, :13] = 9
    target = pydicom.dcmread(save_result("rtstruct", row, box, LabelLegend({9: "PTV"})))

    def add_target(dataset):
        for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
            dataset[keyword].value.append(target[keyword][0])

    path = edit_file(save_result("rtstruct", row), add_target)
    assert "overlap ('PTV' and 'Rückenmark')" in capture_input_error(load_values, row, path)
    assert np.array_equal(load_values(row, path, annotated_names=("ptv",)), box)
    nested = load_values(row, path, annotated_values=(4, 9, 300))
    assert np.array_equal(nested, np.where(LABELS, LABELS, box))
    edit_file(path, lambda dataset: setattr(dataset.RTROIObservationsSequence[-1], "RTROIInterpretedType", "EXTERNAL"))
    assert np.array_equal(load_values(row, path), LABELS)
    assert np.array_equal(load_scan(replace(row, mask=path)).mask, nested > 0)


@pytest.mark.parametrize("kind", ["FRACTIONAL", "LABELMAP"])
def test_read_seg_without_empty_frames(row, kind):
    def convert_frames(dataset):
        groups, pixels = dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array
        if kind == "LABELMAP":
            groups, pixels = groups[:6], np.searchsorted([0, 4, 300], LABELS)
        indices = np.flatnonzero(pixels.any(axis=(1, 2)))[::-1]
        pixels = np.where(pixels, 51, 49) if kind == "FRACTIONAL" else pixels
        dataset.PerFrameFunctionalGroupsSequence = [groups[index] for index in indices]
        dataset.set_pixel_data(pixels[indices].astype(np.uint8), "MONOCHROME2", 8)
        dataset.update({"SegmentationType": kind, "MaximumFractionalValue": 100})
        dataset.compress(uid.RLELossless)

    path = edit_file(save_result("dicom-seg", row), convert_frames)
    assert np.array_equal(load_values(row, path), LABELS)
    assert np.array_equal(read_labels(path).to_values(), LABELS[1:5])


@pytest.mark.parametrize("name", DICOM_FORMATS)
def test_truncated_file_is_rejected(row, name):
    content = (path := save_result(name, row)).read_bytes()
    for length in range(400, len(content) - 100, len(content) // 20):
        path.write_bytes(content[:length])
        assert path.name in capture_input_error(load_values, row, path)


def test_directory_with_one_structure_set_is_labels(row):
    shutil.move(save_result("rtstruct", row), row.image / "RS")
    assert np.array_equal(load_values(row, row.image), LABELS)
    shutil.move(save_result("dicom-seg", row), row.image / "SEG")
    assert "contains 2 DICOM segmentations" in capture_input_error(load_values, row, row.image)


@require_program("dciodvfy")
@pytest.mark.parametrize("name", DICOM_FORMATS)
def test_result_conforms_to_standard(row, name):
    report = subprocess.run(["dciodvfy", save_result(name, row)], capture_output=True, text=True).stderr
    assert ("Segmentation" if name == "dicom-seg" else "RTStructureSet") in report
    assert not [line for line in report.splitlines() if line.startswith("Error")]


@require_program("plastimatch")
def test_plastimatch_exchanges_structure_sets(tmp_path, row):
    def convert(**options):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        subprocess.run(["plastimatch", "convert", *arguments], check=True, capture_output=True)

    path = save_result("rtstruct", row, legend=LabelLegend({4: "cord", 300: "gland"}))
    convert(input=path, referenced_ct=row.image, output_prefix=tmp_path / "masks")
    for name, value in [("cord", 4), ("gland", 300)]:
        assert np.array_equal(
            sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "masks" / f"{name}.mha")), value == LABELS
        )
    convert(input_prefix=tmp_path / "masks", referenced_ct=row.image, output_dicom=tmp_path / "exported")
    labels = load_scan(replace(row, labels=tmp_path / "exported"), labelled=True).labels
    (cord_value,) = (value for value, name in labels.names.items() if name == "cord")
    assert np.array_equal(labels.to_values() == cord_value, LABELS == 4)
