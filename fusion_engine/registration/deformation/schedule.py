"""Step counts, step lengths and regularisation of each method at each pyramid level.

Finer levels take fewer steps, as each costs more. Stronger smoothing trades the fit of one atlas for robustness.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fusion_engine.registration.deformation.pyramid import Level
from fusion_engine.registration.settings import RegistrationSettings

_MAX_SMALL_LEVELS = 2  # a volume with no more pyramid levels is small: under 56 voxels per side
_MIN_LARGE_LEVELS = 4  # a volume with this many is large: 112 voxels per side or more


@dataclass(frozen=True)
class Stage:
    """The optimisation parameters at one level. Lengths are in that level's voxels."""

    step_count: int
    first_step: float
    last_step: float
    label_weight: float  # of the distance to the consensus labels, in the guided registration

    @cached_property
    def step_lengths(self) -> np.ndarray:
        return np.linspace(self.first_step, self.last_step, self.step_count)


@dataclass(frozen=True)
class DenseStage(Stage):
    """The parameters of `DenseOptimizer`."""

    window_radius: int  # of the local correlation
    gradient_radius: int  # a voxel's gradient averages the windows centred within it; 0 uses only its own window
    force_sigma: float  # smooths each update
    field_sigma: float  # smooths the field after each update


@dataclass(frozen=True)
class SplineStage(Stage):
    """The parameters of `SplineOptimizer`."""

    control_spacing: float
    bending_weight: float


# By dimension count, finest level first. The last stage also applies to all coarser levels.
_DENSE_STAGES = {
    2: (
        DenseStage(3, 0.8, 0.4, 0, window_radius=4, gradient_radius=4, force_sigma=3.0, field_sigma=1.0),
        DenseStage(5, 0.9, 0.4, 6, window_radius=4, gradient_radius=4, force_sigma=2.0, field_sigma=0.7),
        DenseStage(10, 0.9, 0.4, 10, window_radius=4, gradient_radius=4, force_sigma=2.5, field_sigma=0.8),
    ),
    3: (
        DenseStage(12, 0.8, 0.4, 0, window_radius=2, gradient_radius=2, force_sigma=1.2, field_sigma=0.5),
        DenseStage(20, 0.7, 0.3, 2, window_radius=2, gradient_radius=2, force_sigma=1.2, field_sigma=0.5),
        DenseStage(24, 0.8, 0.3, 3, window_radius=2, gradient_radius=2, force_sigma=1.2, field_sigma=0.55),
    ),
}
# The initial transform already fits a small structure closely. More deformation correlates the atlases' errors,
# which fusion then cannot correct.
_SMALL_DENSE_STAGES = (
    DenseStage(6, 0.8, 0.4, 0, window_radius=1, gradient_radius=0, force_sigma=1.2, field_sigma=0.72),
    DenseStage(16, 0.7, 0.3, 2, window_radius=1, gradient_radius=0, force_sigma=1.2, field_sigma=0.6),
)
# Steps are scaled by the largest force. In a large volume that is an outlier and most voxels move far less, so a few
# long steps fit as well as many short ones. Tuned on held-out brain atlases.
_LARGE_DENSE_STAGES = (
    replace(_DENSE_STAGES[3][0], step_count=5, first_step=2.0, last_step=1.0),
    replace(_DENSE_STAGES[3][1], step_count=16, first_step=1.1, last_step=0.4),
    _DENSE_STAGES[3][2],
)
# Fewer, longer and smoother steps, for anatomy that varies much in pose. Tuned on held-out head-and-neck atlases.
_SMOOTH_DENSE_STAGES = {
    2: _DENSE_STAGES[2],
    3: (
        DenseStage(4, 1.5, 0.8, 0, window_radius=2, gradient_radius=2, force_sigma=1.5, field_sigma=0.6),
        DenseStage(12, 1.2, 0.5, 2, window_radius=2, gradient_radius=2, force_sigma=2.0, field_sigma=0.6),
        DenseStage(24, 1.2, 0.4, 3, window_radius=2, gradient_radius=2, force_sigma=2.0, field_sigma=0.7),
    ),
}
_SPLINE_STAGES = {
    2: (
        SplineStage(4, 0.9, 0.3, 0, control_spacing=4.5, bending_weight=0.5),
        SplineStage(8, 1.2, 0.3, 6, control_spacing=2.5, bending_weight=0.5),
        SplineStage(8, 1.2, 0.3, 10, control_spacing=2.5, bending_weight=0.5),
    ),
    3: (
        SplineStage(8, 0.9, 0.3, 0, control_spacing=4, bending_weight=1),
        SplineStage(16, 0.9, 0.3, 2, control_spacing=3, bending_weight=1),
        SplineStage(16, 0.9, 0.3, 3, control_spacing=3, bending_weight=1),
    ),
}


def select_stages(
    settings: RegistrationSettings, levels: list[Level], for_fusion: bool
) -> list[DenseStage | SplineStage]:
    """Return one stage per level, coarsest first. `for_fusion` adapts the standard stages to a volume's size."""
    dimensions = levels[0].dimensions
    stages: tuple[DenseStage | SplineStage, ...] = _DENSE_STAGES[dimensions]
    if settings.method == "ffd":
        stages = _SPLINE_STAGES[dimensions]
    elif settings.schedule == "smooth":
        stages = _SMOOTH_DENSE_STAGES[dimensions]
    elif for_fusion and dimensions == 3 and len(levels) <= _MAX_SMALL_LEVELS:
        stages = _SMALL_DENSE_STAGES
    elif for_fusion and dimensions == 3 and len(levels) >= _MIN_LARGE_LEVELS:
        stages = _LARGE_DENSE_STAGES
    return [stages[min(level, len(stages) - 1)] for level in reversed(range(len(levels)))]
