"""The documented settings of registration."""

from dataclasses import dataclass

from fusion_engine.core.geometry import Grid
from fusion_engine.runtime.validation import check_boolean, check_choice, check_integer

NATIVE_METHODS = ("dense", "ffd", "affine")  # those that run in this package's kernels
METHODS = (*NATIVE_METHODS, "sitk")
SCHEDULES = ("standard", "smooth")


@dataclass(frozen=True)
class RegistrationSettings:
    """How atlases are selected and deformed. An invalid value raises `UsageError`.

    The defaults are what a library means by an absent option. `multiatlas/choices.py` selects others from the atlases.
    """

    method: str = "dense"
    atlas_count: int = 40  # how many of the most similar atlases are deformed and fused
    refine: bool | None = None  # register again, towards the consensus labels; None does so only if slicewise
    slicewise: bool | None = None  # register and fuse slice by slice, or in 3D; None follows the voxel spacing
    schedule: str | None = None  # the steps and the regularisation of the dense field; None is "standard"
    match_depth: bool | None = None  # correct the depth range of each atlas in a stack, by `depth_matching`
    hounsfield: bool | None = None  # compare the first modality in CT's absolute units, where the images have them

    def is_slicewise(self, grid: Grid) -> bool:
        """Resolve `slicewise` for a scan on `grid`. A 2D image is always slicewise."""
        return grid.slice_axis is not None if self.slicewise is None or 1 in grid.shape else self.slicewise

    def should_refine(self, slicewise: bool) -> bool:
        """Resolve `refine`. It is off by default for volumes, where it costs more and gains little."""
        return self.method in ("dense", "ffd") and (slicewise if self.refine is None else self.refine)

    def __post_init__(self) -> None:
        check_choice("registration", self.method, METHODS)
        if self.schedule is not None:
            check_choice("schedule", self.schedule, SCHEDULES)
        for name in ("refine", "slicewise", "match_depth", "hounsfield"):
            if getattr(self, name) is not None:
                check_boolean(name, getattr(self, name), strict=True)
        check_integer("atlas_count", self.atlas_count, 1, strict=True)


DEFAULT_SETTINGS = RegistrationSettings()
