"""A trained network with its preprocessing, and its stored form. The string keys are the file format."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.settings import MAX_SLICE_DISTANCE, STEPS
from fusion_engine.io.archive import ArchiveContent, require_valid, validate_array
from fusion_engine.network.unet import UNet, UNetLayout
from fusion_engine.runtime.errors import InputError

VIEWS = ((), False), ((-2, -1), True), ((-1,), True), ((-2,), False)  # the mirrored axes, and whether y and x swap
_MAX_LEVELS = 5  # bounds the halo that a corrupt file can request


@dataclass(frozen=True)
class NetworkSettings:
    """The choices that validation makes for a network."""

    step: int = 1  # the side of a working pixel, in image pixels; slices are not downsampled
    neighbours: tuple[int, ...] = ()  # the distances of the slices that a 2D network reads as further channels
    slicewise: bool = True
    normalise: bool = True  # scale each image by its own intensity statistics
    augment: bool = True  # random rotation, mirroring and zoom
    jitter: bool = True  # random gain, offset, contrast and noise
    view_count: int = 1  # mirrored copies of an image whose predictions are averaged

    def __str__(self) -> str:
        distances = ", ".join(map(str, self.neighbours))
        context = f"neighbouring slices at {distances}" if distances else "no neighbouring slices"
        kinds = " and ".join(["spatial"] * self.augment + ["intensity"] * self.jitter) or "no"
        return (
            f"step {self.step}, {context if self.slicewise else '3D convolutions'}, "
            f"{'per-image normalisation' if self.normalise else 'absolute intensities'}, {kinds} augmentation"
        )

    @property
    def slice_offsets(self) -> list[int]:
        """The slices of a 2D network's input, relative to the predicted one."""
        return sorted([0, *self.neighbours, *(-distance for distance in self.neighbours)])


@dataclass(frozen=True, eq=False)
class NetworkModel:
    """A U-Net with everything that prediction needs."""

    settings: NetworkSettings
    network: UNet
    values: np.ndarray  # the label value of each label index
    scale: np.ndarray  # (channel, 2): the intensity center and spread of the training images
    modalities: tuple[str, ...] = ()  # names of the manifest's image_<name> columns, in order

    @property
    def channel_count(self) -> int:
        return len(self.scale)

    @property
    def receptive_radius(self) -> np.ndarray:
        """The receptive field radius along z, y and x, in working pixels."""
        return np.add(self.network.layout.receptive_radius, (max(self.settings.slice_offsets), 0, 0))

    def check_example(self, example: Example) -> None:
        if (count := len(example.channels)) != self.channel_count:
            raise InputError(f"{example.name} has {count} channel(s), but the model expects {self.channel_count}")


def pack_network_model(model: NetworkModel) -> ArchiveContent:
    settings, network = model.settings, model.network
    metadata = {
        "step": settings.step,
        "neighbours": settings.neighbours,
        "slicewise": settings.slicewise,
        "normalise": settings.normalise,
        "augment": settings.augment,
        "jitter": settings.jitter,
        "view_count": settings.view_count,
        "widths": network.layout.widths,
        "modalities": model.modalities,
    }
    arrays = {"unet/values": model.values, "unet/scale": model.scale}
    for index, (weights, biases) in enumerate(zip(network.weights, network.biases)):
        arrays |= {f"unet/weights_{index}": weights, f"unet/biases_{index}": biases}
    return metadata, arrays


def unpack_network_model(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> NetworkModel:
    """Validate every shape and dtype that the kernels rely on. Call it under `wrap_read_errors`."""
    step, neighbours, widths = metadata["step"], tuple(metadata["neighbours"]), tuple(metadata["widths"])
    require_valid(type(step) is int and step in STEPS, "step")
    view_count = metadata["view_count"]
    require_valid(type(view_count) is int and 1 <= view_count <= len(VIEWS), "view count")
    slicewise, normalise, augment, jitter = (bool(metadata[k]) for k in ("slicewise", "normalise", "augment", "jitter"))
    settings = NetworkSettings(step, neighbours, slicewise, normalise, augment, jitter, view_count)
    is_in_range = all(type(distance) is int and 1 <= distance <= MAX_SLICE_DISTANCE for distance in neighbours)
    require_valid(is_in_range and (settings.slicewise or not neighbours), "neighbours")
    layout = UNetLayout.get_default(settings.slicewise)._replace(widths=widths)
    require_valid(0 < len(widths) <= _MAX_LEVELS and layout.has_valid_widths, "layer widths")
    values = validate_array(arrays["unet/values"], "label values", (None,), np.int64)
    require_valid(2 <= len(values) <= 2**16 and values[0] >= 0 and (np.diff(values) > 0).all(), "label values")
    scale = validate_array(arrays["unet/scale"], "intensity scale", (None, 2), np.float32)
    require_valid(len(scale) and (scale[:, 1] > 0).all(), "intensity scale")
    weights, biases = [], []
    for index, shape in enumerate(layout.compute_layer_shapes(len(scale) * len(settings.slice_offsets), len(values))):
        weights.append(validate_array(arrays[f"unet/weights_{index}"], "weights", shape, np.float32))
        biases.append(validate_array(arrays[f"unet/biases_{index}"], "biases", shape[3:], np.float32))
    network = UNet(layout, weights, biases, len(values))
    return NetworkModel(settings, network, values, scale, tuple(map(str, metadata["modalities"])))
