"""Write labels as a binary DICOM SEG object, which every reader of SEG supports."""

from collections.abc import Sequence
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

from fusion_engine.io.formats.dicom_colors import encode_cielab
from fusion_engine.io.formats.dicom_derived import (
    PRODUCT_NAME,
    DerivedLabels,
    format_decimals,
    make_item,
    make_reference,
    save_dataset,
)
from fusion_engine.io.validation import UnsupportedDataError
from fusion_engine.runtime.pool import check_cancelled

_MAX_PIXEL_BITS = 8 * (2**32 - 2)  # an element's length has 32 bits
_MAX_SEGMENTS = 2**16 - 1

type _Frame = tuple[int, int, int]  # the indices of its segment, labelled time frame and slice


def write_labels(path: Path, labels: DerivedLabels) -> None:
    """Write one frame per segment and slice. Segments are numbered from 1, and their descriptions keep the values."""
    frames = _list_frames(labels)
    _, height, width = labels.source.grid.shape
    if len(frames) * height * width > _MAX_PIXEL_BITS or len(labels.values) > _MAX_SEGMENTS:
        raise UnsupportedDataError(f"{len(labels.values):,} segments in {len(frames):,} frames exceed a SEG's limits")
    source = labels.source_dataset
    dataset = labels.create_dataset("SEG", uid.SegmentationStorage)
    dataset.update(
        make_item(
            ImageType=["DERIVED", "PRIMARY"],
            ContentLabel="SEGMENTATION",
            ContentDescription=None,
            ContentCreatorName=None,
            SegmentationType="BINARY",
            SegmentsOverlap="NO",
            SegmentSequence=[_describe_segment(labels, index) for index in range(len(labels.values))],
            ReferencedSeriesSequence=_list_source_series(labels),
            LossyImageCompression="01" if source.get("LossyImageCompression") == "01" else "00",
            SharedFunctionalGroupsSequence=[_build_shared_groups(labels)],
            PerFrameFunctionalGroupsSequence=_build_frame_groups(labels, frames),
            NumberOfFrames=len(frames),
            Rows=height,
            Columns=width,
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            PixelRepresentation=0,
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
        )
    )
    dataset.update(_describe_dimensions(labels))
    dataset.add_new("PixelData", "OB", _pack_frames(labels, frames))
    save_dataset(path, dataset, uid.ExplicitVRLittleEndian)


def _list_frames(labels: DerivedLabels) -> list[_Frame]:
    """List the non-empty frames, and those that show a reader without the source every segment and the whole grid."""
    segment_indices = {value: index for index, value in enumerate(labels.values)}
    frame_count, depth = labels.voxels.shape[:2]
    frames = {
        (segment_indices[value], time, z)
        for time, z in np.ndindex(frame_count, depth)
        for value in np.unique(labels.voxels[time, z][labels.voxels[time, z] != 0]).tolist()
    }
    frames |= {(index, 0, 0) for index in set(segment_indices.values()) - {frame[0] for frame in frames}}
    return sorted(frames | {(0, time, z) for time, z in np.ndindex(frame_count, depth)})


def _pack_frames(labels: DerivedLabels, frames: Sequence[_Frame]) -> bytes:
    packed = bytearray()
    for batch in batched(frames, 8):  # noqa: B911 (frames are not padded, so only eight end on a byte)
        check_cancelled()
        masks = [labels.voxels[time, z] == labels.values[segment] for segment, time, z in batch]
        packed += np.packbits(np.stack(masks), bitorder="little").tobytes()
    return bytes(packed)


def _make_code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [make_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _describe_segment(labels: DerivedLabels, index: int) -> Dataset:
    value = labels.values[index]
    tissue = _make_code("85756007", "SCT", "Tissue")  # a name does not determine an anatomical code
    return make_item(
        SegmentNumber=index + 1,
        SegmentLabel=labels.get_name(value),
        SegmentDescription=f"label {value}",
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=PRODUCT_NAME,
        SegmentedPropertyCategoryCodeSequence=tissue,
        SegmentedPropertyTypeCodeSequence=tissue,
        RecommendedDisplayCIELabValue=encode_cielab(labels.legend.get_color(value)),
    )


def _list_source_series(labels: DerivedLabels) -> list[Dataset]:
    items = []
    for series, planes in labels.group_planes().items():
        instances = {plane.instance_uid: plane for plane in planes}.values()
        references = [make_reference(plane, with_frame_number=False) for plane in instances]
        items.append(make_item(SeriesInstanceUID=series, ReferencedInstanceSequence=references))
    return items


def _describe_dimensions(labels: DerivedLabels) -> Dataset:
    pointers = {"ReferencedSegmentNumber": "SegmentIdentificationSequence"}
    pointers |= {"TemporalPositionIndex": "FrameContentSequence"} if len(labels.frames) > 1 else {}
    pointers |= {"ImagePositionPatient": "PlanePositionSequence"}
    organization = {"DimensionOrganizationUID": labels.make_uid("dimensions")}
    dimensions = [
        make_item(DimensionIndexPointer=Tag(keyword), FunctionalGroupPointer=Tag(group), **organization)
        for keyword, group in pointers.items()
    ]
    return make_item(DimensionOrganizationSequence=[make_item(**organization)], DimensionIndexSequence=dimensions)


def _build_shared_groups(labels: DerivedLabels) -> Dataset:
    plane = labels.source.slices[0][0]
    (slice_spacing,) = format_decimals(abs(labels.source.grid.affine[:3, 0] @ plane.normal))
    measures = make_item(
        PixelSpacing=format_decimals(plane.spacing[::-1]),
        SliceThickness=slice_spacing,
        SpacingBetweenSlices=slice_spacing,
    )
    orientation = make_item(ImageOrientationPatient=format_decimals(plane.orientation))
    return make_item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _build_frame_groups(labels: DerivedLabels, frames: Sequence[_Frame]) -> list[Dataset]:
    purpose = _make_code("121322", "DCM", "Source image for image processing operation")
    derivation = _make_code("113076", "DCM", "Segmentation")

    @cache
    def describe_plane(time: int, z: int) -> dict[str, list[Dataset]]:
        reference = make_reference(labels.source.slices[z][labels.frames[time]])
        reference.update({"SpatialLocationsPreserved": "YES", "PurposeOfReferenceCodeSequence": purpose})
        position = format_decimals(labels.source.slices[z][0].position)
        return {
            "DerivationImageSequence": [make_item(SourceImageSequence=[reference], DerivationCodeSequence=derivation)],
            "PlanePositionSequence": [make_item(ImagePositionPatient=position)],
        }

    groups = []
    for segment, time, z in frames:
        content = make_item(DimensionIndexValues=[segment + 1, z + 1])
        if len(labels.frames) > 1:
            content = make_item(DimensionIndexValues=[segment + 1, time + 1, z + 1], TemporalPositionIndex=time + 1)
        identification = make_item(ReferencedSegmentNumber=segment + 1)
        groups.append(
            make_item(
                FrameContentSequence=[content],
                SegmentIdentificationSequence=[identification],
                **describe_plane(time, z),
            )
        )
    return groups
