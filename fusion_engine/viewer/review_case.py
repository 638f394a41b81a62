"""Load one case of a run as layer data, and save its corrected labels. Nothing here touches the viewer."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume, make_placeholder_array
from fusion_engine.imaging.conversion import to_labels
from fusion_engine.imaging.regridding import reorder_to_grid
from fusion_engine.io.reading import read_volume
from fusion_engine.jobs import review
from fusion_engine.jobs.evaluation.run_inputs import read_run_record
from fusion_engine.jobs.evaluation.run_results import read_run_legend
from fusion_engine.jobs.review_formats import synchronize_formats
from fusion_engine.runtime.errors import InputError, OutputError
from fusion_engine.viewer.display import LayerData, Layout, read_image_layers


@dataclass(eq=False)
class CaseLabels:
    """The label file of a case, in the layout of its image."""

    directory: Path
    case: review.Case
    layout: Layout
    metadata: Volume  # of the label file; its values are a placeholder
    saved_values: np.ndarray
    legend: LabelLegend
    label_values: list[int]  # those of the file and of the legend, without 0
    _lock: threading.Lock = field(default_factory=threading.Lock)  # closing the widget saves on the GUI thread

    @classmethod
    def read_file(cls, directory: Path, case: review.Case, layout: Layout) -> Self:
        volume = read_volume(case.row.get_labels_path())
        frames = [to_labels(volume.get_frame(index)) for index in range(len(volume.values))]
        legend = frames[0].legend.merge(read_run_legend(directory))
        label_values = sorted({*legend.values, *(value for frame in frames for value in frame.values.tolist())} - {0})
        values = _to_layout(np.stack([frame.to_values() for frame in frames]), volume, layout)
        values = values.astype(np.min_scalar_type(max(label_values, default=0)))
        metadata = replace(volume, values=make_placeholder_array(volume.values.shape, values.dtype))
        return cls(directory, case, layout, metadata, values, legend, label_values)

    def save_edits(self, layer_values: np.ndarray) -> bool:
        """Write `layer_values` if they differ from the saved labels, and return whether they did."""
        with self._lock:
            if np.array_equal(layer_values, self.saved_values):
                return False
            if layer_values.shape != self.layout.shape:
                raise OutputError(f"the labels have the shape {layer_values.shape}, expected {self.layout.shape}")
            values, image = np.array(layer_values), self.layout.metadata
            stored = reorder_to_grid(values.reshape(-1, *image.grid.shape), image, self.metadata)
            review.save_labels(self.directory, self.case, stored)
            self.saved_values = values
            return True


@dataclass
class LoadedCase:
    """All that the widget shows for a case. A nonempty `error` says why some of it is missing."""

    case: review.Case
    layout: Layout | None = None
    images: list[LayerData] = field(default_factory=list)
    labels: CaseLabels | None = None
    uncertainty: np.ndarray | None = None
    error: str = ""


def load_case(directory: Path, case: review.Case) -> LoadedCase:
    """Read what can be read of `case`: an unreadable file must not stop the review of the others."""
    loaded = LoadedCase(case)
    try:
        axes = read_run_record(directory).get("settings", {}).get("axes")
        loaded.layout, loaded.images = read_image_layers(case.row, axes)
        if case.row.labels:
            synchronize_formats(directory, [case.row])  # another format may have been edited in another program
            loaded.labels = CaseLabels.read_file(directory, case, loaded.layout)
        if case.uncertainty and case.uncertainty.exists():
            volume = read_volume(case.uncertainty)
            loaded.uncertainty = _to_layout(volume.values[:, 0], volume, loaded.layout)
    except (InputError, OutputError) as error:
        loaded.error = str(error)
    return loaded


def _to_layout(values: np.ndarray, volume: Volume, layout: Layout) -> np.ndarray:
    """Convert the (frame, z, y, x) `values` of `volume` to the axes and the storage order of `layout`."""
    image = layout.metadata
    if len(values) != len(image.values):
        raise InputError(f"{volume.name} has {len(values)} frames, but {image.name} has {len(image.values)}")
    return reorder_to_grid(values, volume, image).reshape(layout.shape)
