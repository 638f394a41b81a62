"""A trained learner, with the metadata of its training images."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.model.model import Model
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.pixel_classification.channels import ChannelLayout, ChannelSelection, parse_channel_selection
from fusion_engine.pixel_classification.learned_fill import LearnedFill
from fusion_engine.pixel_classification.learners import Learner
from fusion_engine.pixel_classification.objects.model import ObjectModel
from fusion_engine.pixel_classification.pixel_size import UNCALIBRATED, PixelSize
from fusion_engine.pixel_classification.status.calibration import StatusCalibration
from fusion_engine.runtime.errors import UsageError
from fusion_engine.runtime.validation import check_boolean


class InputOptions(NamedTuple):
    """How to interpret the images of training or prediction."""

    axes: str | None = None  # overrides the axis names of a file or an array
    channels: ChannelSelection = ()
    resample: bool = True  # False ignores calibrated pixel sizes

    @classmethod
    def parse(cls, axes: str | None, channels: object, resample: bool) -> "InputOptions":
        """Validate the options of a command, or the parameters of the estimator."""
        check_boolean("resample", resample)
        return cls(axes, parse_channel_selection(channels), bool(resample))


@dataclass(frozen=True, eq=False)
class PixelModel:
    """The content of a model file."""

    learner: Learner
    channels: ChannelLayout | None = None  # None if unknown: all channels are read, in order
    pixel_size: PixelSize = UNCALIBRATED  # in canonical orientation; None along z unless the learner reads along it
    axes: str | None = None  # as given for training
    learned_fill: LearnedFill = field(default_factory=LearnedFill)
    legend: LabelLegend = field(default_factory=LabelLegend)
    palette: np.ndarray | None = None  # (value, RGB) of palette label maps; an RGB map's colours are its values
    has_merged_instances: bool = False  # the training labels numbered objects, which became label 1
    source_hash: str = ""  # of the files and settings from which `train` made it
    validation_scores: dict[int, float] = field(default_factory=dict)  # the IoU of each value on held-out labels
    objects: ObjectModel = field(default_factory=ObjectModel)
    calibration: StatusCalibration | None = None  # None in formats 1 and 2, and for very small training images

    @property
    def values(self) -> np.ndarray:
        """The label value of each label index of a prediction."""
        return self.learner.values

    @property
    def classes(self) -> np.ndarray:
        """The label values that results hold: `values`, but for the boundary class of an instance model."""
        return self.objects.get_label_values(self.values)

    @property
    def label_names(self) -> dict[int, str]:
        return dict(self.legend.names)

    @property
    def cascade(self) -> Model:
        """The KernelBoost learner. Raises UsageError if the learner is a network."""
        if not isinstance(self.learner, Model):
            raise UsageError("the model holds a network (method unet), not KernelBoost; use PixelClassifier")
        return self.learner
