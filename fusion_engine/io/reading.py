"""Read any supported file or directory. Voxels keep their storage order."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from fusion_engine.core.images import LabelMap, merge_label_values
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume, select_frame, split_frames
from fusion_engine.imaging.conversion import to_labels
from fusion_engine.imaging.regridding import GriddedData
from fusion_engine.io.names import AnyPath, resolve_dicomdir
from fusion_engine.io.registry import check_content, detect_format, get_format_name
from fusion_engine.io.validation import check_exists, wrap_read_errors
from fusion_engine.runtime.errors import InputError


class LabelObject(Protocol):
    """A file of labels that are defined in patient coordinates, and are read onto the grid of their image."""

    @property
    def path(self) -> Path: ...

    def read_volume(
        self, like: GriddedData | None, selection: Collection[int | str], is_mask: bool = False
    ) -> Volume: ...

    def read_legend(self) -> LabelLegend: ...


def read_labels(path: AnyPath) -> LabelMap:
    return to_labels(read_volume(path))


def read_label_frames(
    path: AnyPath,
    frame_number: int | None = None,
    image: Path | None = None,
    series: str | None = None,
    selection: Collection[int | str] = (),
) -> tuple[LabelMap, ...]:
    """Read all frames as label maps with the same `values`, or only the frame `frame_number` (from 1).

    The stack `series` of `image` is read only for DICOM SEG and RTSTRUCT labels: see `read_label_volume`.
    """
    label_object = find_label_object(path)
    if label_object is None:
        volume = read_label_volume(path, None)
    else:
        like = read_volume(image, series) if image and image.exists() and image != label_object.path else None
        volume = label_object.read_volume(like, selection)
    return merge_label_values([to_labels(frame) for frame in split_frames(select_frame(volume, frame_number))])


def read_label_volume(
    path: AnyPath, like: GriddedData | None, selection: Collection[int | str] = (), is_mask: bool = False
) -> Volume:
    """Read labels or a mask. Most formats have their own grid; DICOM SEG and RTSTRUCT get that of the image `like`.

    Of those two, only the segments with the values or names in `selection` are read, if there are any. Selected
    segments may overlap, as may those of a mask.
    """
    label_object = find_label_object(path)
    if label_object:
        return label_object.read_volume(like, selection, is_mask)
    is_hdf5 = get_format_name(Path(path)) == "hdf5"  # which may hold the image too
    return read_volume(path, ("*mask*" if is_mask else "*label*") if is_hdf5 else None)


def find_label_object(path: AnyPath) -> LabelObject | None:
    """Return the DICOM SEG or RTSTRUCT object at `path`, if there is one."""
    path = resolve_dicomdir(Path(path))
    with diagnose_read_errors(path):
        image_format = detect_format(path)
        return image_format.import_module().find_label_object(path) if image_format.name == "dicom" else None


def read_volume(path: AnyPath, series: str | None = None, axes: str | None = None, follows_itk: bool = False) -> Volume:
    """Read all frames and channels, without validating their values.

    `series` selects a series of a DICOM directory, or an image of a microscopy file. `axes`, such as "CYX", overrides
    the axis names of those; for other formats, "CZYX" interprets the fourth dimension as channels instead of time.
    `follows_itk` ignores what ITK ignores: NRRD and MetaImage units, SPM's geometry and ImageJ's value calibration.
    """
    path = resolve_dicomdir(Path(path))
    with diagnose_read_errors(path), np.errstate(all="ignore"):
        return _decode_volume(path, series, axes, follows_itk)


@contextmanager
def diagnose_read_errors(path: Path) -> Iterator[None]:
    """Check that the image `path` exists, and raise an `InputError` with the cause if reading it fails."""
    check_exists(path)
    try:
        with wrap_read_errors(path):
            yield
    except InputError:
        check_content(path)
        raise


def _decode_volume(path: Path, series: str | None, axes: str | None, follows_itk: bool) -> Volume:
    image_format = detect_format(path)
    module = image_format.import_module()
    if image_format.supports_series:
        return module.read_volume(path, series)
    if image_format.supports_axes and not (follows_itk and image_format.supports_itk_rules):
        with module.open_slices(path, axes, series) as slices:
            return slices.read_volume()
    volume = module.read_volume(path, follows_itk) if image_format.supports_itk_rules else module.read_volume(path)
    if axes and "C" in axes.upper() and volume.values.shape[1] == 1:
        header = replace(volume.header, axes=volume.header.axes.replace("T", ""))
        return replace(volume, values=volume.values.swapaxes(0, 1), header=header)
    return volume
