"""The tags that SEG and RTSTRUCT results share. This is the only module that reads tags that identify a patient."""

import copy
import hashlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataset import FileMetaDataset

from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.formats.dicom_planes import Plane, read_header
from fusion_engine.io.formats.dicom_source import SourceSeries
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError

PRODUCT_NAME = "fusion-engine"
_REQUIRED_TAGS = (  # written empty if the source lacks them
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_OPTIONAL_TAGS = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
_ANATOMY_TAGS = ("BodyPartExamined", "Laterality")  # which an RTSTRUCT does not have
_MAX_TEXT_BYTES = 64  # of the value representation LO
_SERIES_NUMBER_OFFSET = 1000  # lists the result after the scanner's series
_UNKNOWN_DATE = "19000101"


@dataclass(frozen=True, eq=False)
class DerivedLabels:
    """Labels of the images of a DICOM series."""

    source: SourceSeries
    frames: Sequence[int]  # the indices of the labelled time frames of `source`
    voxels: np.ndarray  # (labelled frame, z, y, x) label values
    values: Sequence[int]  # of the segments, sorted and without 0
    legend: LabelLegend

    @cached_property
    def source_dataset(self) -> Any:
        file = self.source.slices[0][0].file
        with wrap_read_errors(file):
            return read_header(file)

    def get_name(self, value: int) -> str:
        """Return the name of a label as DICOM text, which is short and has no backslash or control character."""
        name = " ".join(self.legend.get_name(value).replace("\\", "/").split())
        return "".join(filter(str.isprintable, name)).encode()[:_MAX_TEXT_BYTES].decode(errors="ignore")

    def group_planes(self) -> dict[str, list[Plane]]:
        """Return the labelled images by series UID."""
        groups: dict[str, list[Plane]] = {}
        for plane in (planes[frame] for planes in self.source.slices for frame in self.frames):
            groups.setdefault(plane.series, []).append(plane)
        return groups

    def make_uid(self, role: str) -> str:
        """Return a UID that depends only on `role` and the content, so that equal results give equal files."""
        return _to_uid(f"{role} {self._content_hash}")

    def create_dataset(self, modality: str, sop_class: str) -> Any:
        """Return a new instance in a new series of the source's study. Its dates are the source's, not the clock's."""
        source, first_plane = self.source_dataset, self.source.slices[0][0]
        dataset = make_item(SpecificCharacterSet="ISO_IR 192", **dict.fromkeys(_REQUIRED_TAGS))
        with wrap_read_errors(first_plane.file):
            for keyword in filter(source.get, _REQUIRED_TAGS + _OPTIONAL_TAGS + _ANATOMY_TAGS * (modality == "SEG")):
                dataset.add_new(keyword, dictionary_VR(keyword), _decode_value(source[keyword]))
        prefix = next((name for name in ("Content", "Series", "Study") if source.get(f"{name}Date")), "")
        dataset.update(
            {
                "SOPClassUID": sop_class,
                "SOPInstanceUID": self.make_uid(f"{modality} instance"),
                "SeriesInstanceUID": self.make_uid(f"{modality} series"),
                "FrameOfReferenceUID": dataset.FrameOfReferenceUID or _to_uid(first_plane.series),
                "Modality": modality,
                "SeriesNumber": _SERIES_NUMBER_OFFSET + first_plane.series_number % 10**9,
                "SeriesDescription": f"{PRODUCT_NAME} segmentation",
                "InstanceNumber": 1,
                "ContentDate": source.get(f"{prefix}Date") if prefix else _UNKNOWN_DATE,
                "ContentTime": (prefix and source.get(f"{prefix}Time")) or "000000",
                "Manufacturer": PRODUCT_NAME,
                "ManufacturerModelName": PRODUCT_NAME,
                "DeviceSerialNumber": "0",
                "SoftwareVersions": version("atlas-fusion-engine"),
            }
        )
        return dataset

    @cached_property
    def _content_hash(self) -> str:
        images = [(plane.instance_uid, plane.index) for planes in self.group_planes().values() for plane in planes]
        content = [images, list(self.values), self.legend.select(self.values).to_dict(), version("atlas-fusion-engine")]
        digest = hashlib.sha256(json.dumps(content).encode())
        digest.update(np.ascontiguousarray(self.voxels).data)
        return digest.hexdigest()


def check_source(source: SourceSeries) -> None:
    """Raise `InputError` unless a SEG or RTSTRUCT object can refer to the images of `source`."""
    planes = source.stack.planes
    if planes[0].position is None:
        raise InputError(f"{source.path}: has no patient coordinates, which a DICOM segmentation needs")
    is_unique = len({(plane.instance_uid, plane.index) for plane in planes}) == len(planes)
    if not is_unique or not all(plane.instance_uid and plane.class_uid and "." in plane.series for plane in planes):
        raise InputError(
            f"{source.path}: its images lack a series UID or distinct instance UIDs, so a DICOM segmentation "
            "cannot refer to them; export or anonymize the series again, keeping UIDs"
        )


def make_item(**tags: Any) -> Any:
    dataset: Any = Dataset()
    dataset.update(tags)
    return dataset


def make_reference(plane: Plane, with_frame_number: bool = True) -> Any:
    """Return the sequence item that refers to the image `plane`."""
    item = make_item(ReferencedSOPClassUID=plane.class_uid, ReferencedSOPInstanceUID=plane.instance_uid)
    if plane.is_multi_frame and with_frame_number:
        item.ReferencedFrameNumber = plane.index + 1
    return item


def format_decimals(numbers: Any) -> list[str]:
    """Format numbers within the 16 characters of the value representation DS."""
    return [f"{number:.9g}" for number in (np.round(np.ravel(numbers), 9) + 0.0).tolist()]


def save_dataset(path: Path, dataset: Dataset, transfer_syntax: uid.UID) -> None:
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.save_as(path, enforce_file_format=True)


def _decode_value(element: Any) -> Any:
    """Return the value of `element` without the source's character set, which a person name would keep."""
    if element.VR != "SQ":
        return str(element.value) if element.VR == "PN" else copy.copy(element.value)
    return [make_item(**{tag.keyword: _decode_value(tag) for tag in item if tag.keyword}) for item in element.value]


def _to_uid(text: str) -> str:
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, text).int}"
