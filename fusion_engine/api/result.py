"""The return type of `fe.fuse`, `fe.segment` and `Library.segment`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from fusion_engine.core.images import Image, LabelMap, merge_label_values
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume
from fusion_engine.io.adapters import convert_to_source_type, convert_to_volume
from fusion_engine.io.manifest import Row
from fusion_engine.io.names import AnyPath
from fusion_engine.io.overwrite import InputFiles
from fusion_engine.io.result_formats import RESULT_FORMATS, check_result_format, write_result
from fusion_engine.io.writing import write_labels
from fusion_engine.multiatlas.result import TargetResult
from fusion_engine.runtime.errors import UsageError
from fusion_engine.runtime.log import format_list
from fusion_engine.runtime.validation import check_choice

_MAX_REPR_LABELS = 6


class Result:
    """A segmentation, as `fuse` and `segment` return it. It is not constructed directly.

    Its maps are on the target's grid and have the target's type. For a path they are SimpleITK images.

    Attributes
    ----------
    labels : image
        The label of each voxel, in the atlases' label values.
    label_values : list of int
        The atlases' label values in ascending order, starting with 0 for the background.
    label_names : dict of int to str
        The names by label value: from `label_names=`, from the library, or from label files such as `.seg.nrrd`.
    status : {"ok", "suspect"}
        The outcome of the quality check of `segment`. Always `"ok"` from `fuse`.
    message : str
        Why the status is `"suspect"`, or an empty string.
    predicted_dice : float or None
        The estimated mean Dice over the labels. None from `fuse`, and with fewer than three atlases.
    structures : dict of int to dict
        Per label but 0, the columns of `structures.csv`: `label`, `name`, `volume_ml`, `predicted_dice`, `status` and
        `message`. Empty from `fuse`.
    ed_frame, es_frame : int or None
        The end-diastolic and end-systolic frames of a cine, counting from 1.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> atlas_labels = [np.array([[0, 5, 5], [0, 0, 0]])] * 3 + [np.array([[0, 0, 5], [0, 0, 0]])]
    >>> result = fe.fuse(np.eye(2, 3), None, atlas_labels, "mv")
    >>> result.labels.tolist()
    [[0, 5, 5], [0, 0, 0]]
    >>> result.label_values, result.status, result.predicted_dice
    ([0, 5], 'ok', None)
    >>> result
    <Result: ok; 3×2×1 voxels; label 5>
    """

    def __init__(
        self,
        result: TargetResult,
        source: Any,
        reference: Image,
        legend: LabelLegend,
        input_files: Sequence[Path],
        series: str | None = None,
        segment_names: Mapping[int, str] | None = None,
    ) -> None:
        self._result, self._source, self._reference = result, source, reference
        self._legend, self._input_files = legend, input_files
        self._segment_names = legend.names if segment_names is None else segment_names  # to match a truth's by
        self._row = (
            Row("target", Path(source).absolute(), series=series) if isinstance(source, str | PathLike) else None
        )
        self.label_values: list[int] = result.frames[0].label_values.tolist()
        self.label_names = dict(legend.names)
        self.status, self.message = result.status, result.message
        self.predicted_dice: float | None = result.columns.get("predicted_dice")
        self.structures = {structure.label: structure._asdict() for structure in result.structures}
        self.ed_frame: int | None = result.columns.get("ed_frame")
        self.es_frame: int | None = result.columns.get("es_frame")
        self.labels = convert_to_source_type(source, result.get_labels(), reference)

    def __repr__(self) -> str:
        frame_count = len(self._result.frames)
        size = "×".join(map(str, self._reference.grid.shape[::-1]))
        parts = [f"{self.status} ({self.message})" if self.message else self.status]
        parts += [] if self.predicted_dice is None else [f"predicted Dice {self.predicted_dice:.3f}"]
        parts += [f"{size} voxels", *[f"{frame_count} frames"] * (frame_count > 1)]
        return f"<Result: {'; '.join([*parts, format_labels(self.label_values, self.label_names)])}>"

    def save(self, path: AnyPath, format: str | None = None) -> None:
        """Write `labels`, with any edits made to it, on the target's grid.

        Label names and colours are kept in the formats that store them.

        Parameters
        ----------
        path : path
            The exact path to write, such as `labels.nii.gz`, `labels.seg.nrrd`, `labels.tif` or `labels.ome.zarr`.
            An existing file is replaced, unless it is the target or an atlas.
        format : {"nifti", "seg-nrrd", "dicom-seg", "rtstruct"}, optional
            Default: by the extension. A `.dcm` file is an RTSTRUCT if its name contains `rtstruct`, else a SEG.
            Both refer to the source series, so the target must have been given as the path of a DICOM series.

        Raises
        ------
        UsageError
            If the extension is not that of a writable format or of `format`, or a DICOM format has no source series.
        OutputError
            If `path` cannot be written, or is an input.

        Examples
        --------
        >>> import numpy as np
        >>> import SimpleITK as sitk
        >>> import fusion_engine as fe
        >>> atlas_labels = [np.array([[0, 5, 5], [0, 0, 0]])] * 3
        >>> fe.fuse(np.eye(2, 3), None, atlas_labels, "mv", spacing=(2, 0.5)).save("labels.nii.gz")
        >>> sitk.ReadImage("labels.nii.gz").GetSpacing()
        (0.5, 2.0)
        """
        path = Path(path)
        dicom_format = _select_dicom_format(path, format)
        InputFiles(self._input_files).check_output(path)
        grid = self._reference.grid
        values = convert_result(self).values[:, 0]
        frames = merge_label_values([LabelMap.from_values(frame, grid).with_legend(self._legend) for frame in values])
        if not dicom_format:
            write_labels(path, frames, self._reference)
        elif self._row is None:
            raise UsageError(f"{dicom_format} refers to the source series; give the target as a DICOM directory's path")
        else:
            check_result_format(dicom_format, self._row)
            write_result(dicom_format, path, list(frames), self._reference, self._row, self._legend)

    def probability(self, label: int) -> Any:
        """Return the probability map of one label.

        Parameters
        ----------
        label : int
            One of `label_values`.

        Returns
        -------
        image
            The float32 probability of `label` at each voxel.

        Raises
        ------
        UsageError
            If `label` is not in `label_values`.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> atlas_labels = [np.array([[0, 5, 5], [0, 0, 0]])] * 3 + [np.array([[0, 0, 5], [0, 0, 0]])]
        >>> fe.fuse(np.eye(2, 3), None, atlas_labels, "mv").probability(5).tolist()
        [[0.0, 0.75, 1.0], [0.0, 0.0, 0.0]]
        """
        return convert_to_source_type(self._source, self._result.get_probability(label), self._reference)

    @cached_property
    def uncertainty(self) -> Any:
        """The probability that each voxel has a label other than the one in `labels`.

        Returns
        -------
        image
            The float32 map of 1 minus the probability of the assigned label.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> atlas_labels = [np.array([[0, 5, 5], [0, 0, 0]])] * 3 + [np.array([[0, 0, 5], [0, 0, 0]])]
        >>> fe.fuse(np.eye(2, 3), None, atlas_labels, "mv").uncertainty.tolist()
        [[0.0, 0.25, 0.0], [0.0, 0.0, 0.0]]
        """
        return convert_to_source_type(self._source, self._result.get_uncertainty(), self._reference)


def convert_result(result: Result) -> Volume:
    """Return the present `labels` of `result` with the target's geometry, which an array does not hold."""
    image = result._reference
    values = convert_to_volume(result.labels, name="the result").values
    names, axes = tuple(result._segment_names.items()), image.header.axes.replace("TYX", "TZYX")
    header = replace(image.header, segment_names=names, channel_names=(), axes=axes)
    return Volume(values.reshape(-1, 1, *image.grid.shape), image.grid, "the result", header)


def format_labels(values: Sequence[int], names: Mapping[int, str]) -> str:
    """Format the first few of the label `values` but 0, with their `names`, for a repr."""
    labels = [f"{value} {names.get(value, '')}".strip() for value in values if value]
    return f"label{'s' * (len(labels) != 1)} {format_list(labels, _MAX_REPR_LABELS)}"


def _select_dicom_format(path: Path, name: str | None) -> str | None:
    """Validate the format `name` against `path`. Return the DICOM format to write, or None for an image file."""
    file_name = path.name.lower()
    if name is not None:
        check_choice("format", name, RESULT_FORMATS)
        extension = "." + RESULT_FORMATS[name].partition(".")[2]
        if not file_name.endswith((extension, extension.removesuffix(".gz"))):
            raise UsageError(f"{path}: the name of a {name} file must end in {extension}")
    if not file_name.endswith(".dcm"):
        return None
    return name or ("rtstruct" if "rtstruct" in file_name else "dicom-seg")
