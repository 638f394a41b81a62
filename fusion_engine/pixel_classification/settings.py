"""The settings of `train`, for either learner."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fusion_engine.boosting.settings import BASES, CASCADES, BoostSettings
from fusion_engine.runtime.errors import UsageError
from fusion_engine.runtime.validation import check_boolean, check_choice, check_integer

UNET = "unet"
PRESETS = ("fast", "default", "accurate")
SHARED_OPTIONS = ("method", "seed", "step", "neighbours", "normalise", "augment")  # the others select KernelBoost


@dataclass(frozen=True)
class TrainingSettings:
    """What to train, and with how much effort. A None is chosen from the training data."""

    method: str | None = None
    preset: str = "default"
    instances: bool = False  # the labels hold one id per object
    seed: int = 0
    step: int | None = None
    neighbours: Sequence[int] | None = None
    normalise: bool | None = None
    augment: bool | None = None
    slicewise: bool | None = None  # False gives the network 3D convolutions
    training_steps: int | None = None  # of the network
    boost_options: Mapping[str, Any] = field(default_factory=dict)  # further fields of `BoostSettings`

    def __post_init__(self) -> None:
        check_choice("method", self.method, (None, UNET, *BASES, *CASCADES))
        check_choice("preset", self.preset, PRESETS)
        check_boolean("instances", self.instances)
        if self.slicewise is not None:
            check_boolean("slicewise", self.slicewise)
        if self.training_steps is not None:
            check_integer("training_steps", self.training_steps, 1)
        if self.requires_kernelboost and self.requires_network:
            boost = next(iter(self.boost_options), f"method {self.method}")
            network = "method unet" if self.method == UNET else "training_steps or slicewise"
            raise UsageError(f"{boost} selects KernelBoost, so it cannot be combined with {network}")
        object.__setattr__(self, "neighbours", self.to_boost_settings().neighbours)  # validates the shared options
        if self.neighbours and self.slicewise is not None and not self.slicewise:
            raise UsageError("neighbours applies to a slice-wise network; a 3D network reads all adjacent slices")

    @classmethod
    def from_boost_settings(cls, settings: BoostSettings) -> Self:
        options = asdict(settings)
        return cls(**{name: options.pop(name) for name in SHARED_OPTIONS}, boost_options=options)

    @property
    def requires_kernelboost(self) -> bool:
        return bool(self.boost_options) or self.method not in (None, UNET)

    @property
    def requires_network(self) -> bool:
        is_3d = self.slicewise is not None and not self.slicewise
        return self.method == UNET or self.training_steps is not None or is_3d

    def to_boost_settings(self) -> BoostSettings:
        """Return the settings of KernelBoost, with its defaults in place of each None."""
        shared = {name: value for name in SHARED_OPTIONS if (value := getattr(self, name)) is not None}
        if self.method == UNET:
            del shared["method"]
        return BoostSettings(**shared, **self.boost_options)
