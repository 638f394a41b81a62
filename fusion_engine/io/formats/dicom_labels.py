"""Find a DICOM SEG or RTSTRUCT object, and read it as labels."""

import importlib
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pydicom
from pydicom.dataelem import RawDataElement

from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume
from fusion_engine.imaging.regridding import GriddedData
from fusion_engine.io.formats.dicom_planes import find_other_modality, read_header
from fusion_engine.io.formats.dicom_segments import ReferenceImage
from fusion_engine.io.formats.dicom_source import list_dicom_candidates, read_source, suppress_tag_warnings
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError

_MODALITIES = ("SEG", "RTSTRUCT")
_UNDEFINED_LENGTH = 0xFFFFFFFF


class DicomLabels(NamedTuple):
    """A SEG or RTSTRUCT file, which the module `dicom_<modality>.py` reads."""

    path: Path
    modality: str

    def read_volume(
        self, like: GriddedData | None = None, selection: Collection[int | str] = (), is_mask: bool = False
    ) -> Volume:
        """Read the labels onto the grid of the image `like`, as `read_label_volume` describes."""
        image = None if like is None or like.header.label_object else _to_reference_image(self.path, like)
        module = self._import_module()
        with wrap_read_errors(self.path), suppress_tag_warnings():
            dataset = pydicom.dcmread(self.path, force=True)
            if any(map(_is_truncated, dataset.values())):
                raise InputError(f"{self.path}: is truncated")
            if is_mask:
                selection = [segment.value for segment in module.list_segments(self.path, dataset)]
            return module.read_labels(self.path, dataset, image, selection, allows_overlap=bool(selection))

    def read_legend(self) -> LabelLegend:
        with wrap_read_errors(self.path), suppress_tag_warnings():
            segments = self._import_module().list_segments(self.path, read_header(self.path))
        return LabelLegend(
            {segment.value: segment.name for segment in segments if segment.name},
            {segment.value: segment.color for segment in segments if segment.color},
        )

    def _import_module(self) -> ModuleType:
        return importlib.import_module(f"fusion_engine.io.formats.dicom_{self.modality.lower()}")


def find_label_object(path: Path) -> DicomLabels | None:
    """Return the SEG or RTSTRUCT object that is the file `path`, or the only one in the directory `path`."""
    objects = []
    for file in list_dicom_candidates(path):
        with wrap_read_errors(file), suppress_tag_warnings():
            dataset = read_header(file)
            if dataset is not None and (modality := find_other_modality(dataset)) in _MODALITIES:
                objects.append(DicomLabels(file, str(modality)))
    if len(objects) > 1:
        listing = "".join(f"\n  {file} ({modality})" for file, modality in objects)
        raise InputError(f"{path}: contains {len(objects)} DICOM segmentations; give one file:{listing}")
    return objects[0] if objects else None


def _is_truncated(element: object) -> bool:
    """Return whether the file ends within `element`, which pydicom accepts with a shorter value."""
    return isinstance(element, RawDataElement) and len(element.value or b"") < element.length < _UNDEFINED_LENGTH


def _to_reference_image(path: Path, like: GriddedData) -> ReferenceImage:
    if not like.header.has_world_coordinates:
        raise InputError(f"{path}: is in patient coordinates, which {like.name} does not have")
    source = read_source(*like.header.dicom_source) if like.header.dicom_source else None
    return ReferenceImage(like.name, like.grid, source if source and source.grid.matches(like.grid) else None)
