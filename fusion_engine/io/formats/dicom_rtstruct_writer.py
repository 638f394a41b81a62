"""Write labels as a DICOM RT Structure Set, whose contours follow the edges of the voxels."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from fusion_engine.imaging.contours import trace_polygons
from fusion_engine.io.formats.dicom_derived import PRODUCT_NAME, DerivedLabels, make_item, make_reference, save_dataset
from fusion_engine.runtime.pool import check_cancelled

_STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # by convention; a study has no current SOP class
_MAX_ROI_NUMBER = 2**31 - 1
_COORDINATE_DECIMALS = 5  # of a millimetre


def write_labels(path: Path, labels: DerivedLabels) -> None:
    """Write the one time frame of `labels`. The ROI numbers are the label values, if those fit."""
    dataset = labels.create_dataset("RTSTRUCT", uid.RTStructureSetStorage)
    date, time = dataset.pop("ContentDate").value, dataset.pop("ContentTime").value
    contours = _trace_contours(labels)
    rois, roi_contours, observations = [], [], []
    for index, value in enumerate(labels.values):
        number = value if labels.values[-1] <= _MAX_ROI_NUMBER else index + 1
        rois.append(
            make_item(
                ROINumber=number,
                ROIName=labels.get_name(value),
                ROIDescription=f"label {value}",
                ROIGenerationAlgorithm="AUTOMATIC",
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            )
        )
        roi_contours.append(make_item(ReferencedROINumber=number, ROIDisplayColor=list(labels.legend.get_color(value))))
        if contours[value]:
            roi_contours[-1].ContourSequence = contours[value]
        observations.append(
            make_item(
                ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="ORGAN", ROIInterpreter=None
            )
        )
    dataset.update(
        make_item(
            OperatorsName=None,
            StructureSetLabel=PRODUCT_NAME,
            StructureSetDate=date,
            StructureSetTime=time,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_describe_source(labels, dataset)],
            StructureSetROISequence=rois,
            ROIContourSequence=roi_contours,
            RTROIObservationsSequence=observations,
        )
    )
    save_dataset(path, dataset, uid.ImplicitVRLittleEndian)  # explicit VR limits a contour to 64 KiB


def _describe_source(labels: DerivedLabels, dataset: Dataset) -> Dataset:
    series = [
        make_item(SeriesInstanceUID=series_uid, ContourImageSequence=list(map(make_reference, planes)))
        for series_uid, planes in labels.group_planes().items()
    ]
    study = make_item(
        ReferencedSOPClassUID=_STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=series,
    )
    return make_item(FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _trace_contours(labels: DerivedLabels) -> dict[int, list[Dataset]]:
    """Return the contour items of each label value."""
    (frame,), (voxels,) = labels.frames, labels.voxels
    contours: dict[int, list[Dataset]] = {value: [] for value in labels.values}
    for z, plane in enumerate(voxels):
        check_cancelled()
        references = [make_reference(labels.source.slices[z][frame])]
        for value in np.unique(plane[plane != 0]).tolist():
            for polygon in trace_polygons(plane == value):
                points = labels.source.to_world(z, polygon).round(_COORDINATE_DECIMALS) + 0.0
                text = "\\".join(map(str, points.ravel().tolist())).encode()
                item = make_item(
                    ContourImageSequence=references,
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points),
                )
                # As bytes, which are many times faster than pydicom's numbers. The file stores no VR.
                item.add_new("ContourData", "OB", text + b" " * (len(text) % 2))
                contours[value].append(item)
    return contours
