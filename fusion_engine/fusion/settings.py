"""The fusion settings, their validation, and the defaults that depend on the data."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.registry import DEFAULT_METHOD, METHODS, Method
from fusion_engine.runtime.validation import check_boolean, check_choice, check_integer, is_positive, reject_setting

Size = tuple[int, int, int]

SIZE_SETTINGS = ("patch", "search", "control_spacing")
FEATURE_GROUPS = ("intensity", "gradient", "context", "brief")
CONTEXT_RADII = (4, 8, 16, 32)  # voxels, from the paper

_SELECTED_FRACTION = 0.6  # of the candidates: the paper's 600 of 1,000
_MAX_SIDE = 51  # this limit and the next two reject sizes that would take impractical time or memory
_MAX_VOXELS = {"patch": 15**3, "search": 15**3, "control_spacing": 8**3}
_MAX_COMPARISONS = 2_000_000  # patch voxels times search voxels
_DEFAULT_COST = 0.5  # the paper's C
# No SVM is trained where one label has this fraction of the candidates, as it would almost always predict that label.
# That holds only with many candidates, all features, and γ and C no larger than their defaults. It does not hold in
# volumes, where a thin structure fills a much smaller part of the window.
_MAJORITY_THRESHOLD = 0.88
_MIN_SHORTCUT_CANDIDATES = 300
# h and γ hold for the paper's number of features, and are scaled for any other.
_PAPER_FEATURES = 260
_PAPER_BANDWIDTH = 2.0**4
_PB_BANDWIDTH_FACTOR = 0.5  # on h without augmented features; cross-validated on hearts
_DEFAULT_GAMMA = 2.0**-5  # cross-validated; with the paper's 2⁻⁸, svmaf falls behind pbaf


class _Defaults(NamedTuple):
    """The defaults that depend on the method and on whether the image is fused in plane."""

    patch: Size
    search: Size
    control_spacing: Size
    alpha: float = 0.1
    beta: float = 2.0
    sharpness: float = 1.0


_IN_PLANE = _Defaults((1, 7, 7), (1, 5, 5), (1, 3, 3))  # the paper's
_IN_VOLUMES = _Defaults((5, 5, 5), (5, 5, 5), (3, 3, 3))
# Joint fusion's defaults are cross-validated on hearts in plane, and equal those of ANTs in smaller volumes.
_JOINT_IN_PLANE = _IN_PLANE._replace(control_spacing=(1, 2, 2), alpha=0.5, beta=1.5, sharpness=3.0)
_JOINT_IN_VOLUMES = _IN_VOLUMES._replace(search=(7, 7, 7), control_spacing=(1, 1, 1))
_JOINT_ON_FEATURES = _JOINT_IN_VOLUMES._replace(control_spacing=(2, 2, 2))  # takes a third of the time
# Cross-validated on whole brains, whose thin structures suit a small patch: as accurate in a third of the time.
_JOINT_IN_LARGE_VOLUMES = _JOINT_IN_VOLUMES._replace(patch=(3, 3, 3), search=(5, 5, 5), beta=1.0)
_MIN_LARGE_VOXELS = 500_000  # labelled voxels per atlas, which unlike the image's size do not depend on cropping


@dataclass(frozen=True)
class FusionSettings:
    """The user's fusion settings; docs/methods/fusion.md describes each.

    Sizes are (z, y, x) voxels. None selects a default that depends on the data. A method ignores the settings that
    it does not use.
    """

    method: str = DEFAULT_METHOD
    patch: Size | None = None
    search: Size | None = None
    candidates: int | None = None  # M: the number of candidates that pre-selection keeps
    bandwidth: float | None = None  # h
    features: tuple[str, ...] = FEATURE_GROUPS
    feature_weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # in the order of FEATURE_GROUPS
    gamma: float | None = None
    cost: float = _DEFAULT_COST  # C
    control_spacing: Size | None = None
    alpha: float | None = None
    beta: float | None = None
    sharpness: float | None = None  # the power to which joint fusion raises its weights
    background_weight: float | None = None  # multiplies the probability of label 0 after joint fusion
    intensity_prior: bool | None = None  # then penalise a label at intensities that it rarely has in the atlases

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        for name in SIZE_SETTINGS:
            if getattr(self, name) is not None:
                self._check_size(name, odd=name != "control_spacing")
        if self.candidates is not None:
            check_integer("candidates", self.candidates, 1)
        for name in ("bandwidth", "gamma", "cost", "alpha", "beta", "sharpness", "background_weight"):
            is_automatic = getattr(self, name) is None and name != "cost"
            if not (is_automatic or is_positive(getattr(self, name))):
                self._reject_setting(name, "a number above 0")
        if self.intensity_prior is not None:
            check_boolean("intensity_prior", self.intensity_prior, strict=True)
        self._check_features()
        self._check_comparison_count()

    @property
    def implementation(self) -> Method:
        return METHODS[self.method]

    @property
    def read_radius(self) -> int:
        """An upper bound, for any data, on the distance in voxels that the method reads from a non-consensus voxel."""
        search = max(self.search or _JOINT_IN_VOLUMES.search) // 2
        context = max(CONTEXT_RADII) + 1 if self._uses_setting("features") else 0
        radius = max(*self.patch or _IN_PLANE.patch, context)
        return search + radius + max(self.control_spacing or _IN_VOLUMES.control_spacing)

    def resolve_defaults(self, problem: FusionProblem) -> "ResolvedSettings":
        """Return these settings with every default resolved for `problem`."""
        modalities, *shape = problem.target.shape
        in_plane = problem.slicewise
        if in_plane is None or shape[0] == 1:
            in_plane = Grid.from_spacing(tuple(shape), problem.spacing).slice_axis == 0
        defaults = self._get_defaults(in_plane, problem.labels)._asdict()
        values = _Defaults(*(getattr(self, name) or default for name, default in defaults.items()))
        available = len(problem.labels) * math.prod(values.search)
        selected = min(self.candidates or round(_SELECTED_FRACTION * available), available)
        weights = self._get_group_weights() if self._uses_setting("features") else (1.0, 0.0, 0.0, 0.0)
        scale = modalities * _count_features(values.patch, in_plane, weights) / _PAPER_FEATURES
        bandwidth = _PAPER_BANDWIDTH * scale * (1 if self._uses_setting("features") else _PB_BANDWIDTH_FACTOR)
        gamma = self.gamma or _DEFAULT_GAMMA / scale
        is_smooth_svm = self._uses_setting("gamma") and gamma <= _DEFAULT_GAMMA / scale and self.cost <= _DEFAULT_COST
        is_standard = in_plane and selected >= _MIN_SHORTCUT_CANDIDATES and weights == (1, 1, 1, 1)
        return ResolvedSettings(
            in_plane=in_plane,
            candidates=selected,
            bandwidth=self.bandwidth or bandwidth,
            feature_weights=weights,
            gamma=gamma,
            cost=self.cost,
            majority_threshold=_MAJORITY_THRESHOLD if is_smooth_svm and is_standard else 1.0,
            background_weight=(self._uses_setting("background_weight") and self.background_weight) or 1.0,
            intensity_prior=self._uses_setting("intensity_prior") and bool(self.intensity_prior),
            **values._asdict(),
        )

    def _uses_setting(self, name: str) -> bool:
        return name in self.implementation.parameters

    def _get_defaults(self, in_plane: bool, labels: np.ndarray) -> _Defaults:
        if not self._uses_setting("beta"):
            return _IN_PLANE if in_plane else _IN_VOLUMES
        if in_plane:
            return _JOINT_IN_PLANE
        if self._uses_setting("features"):
            return _JOINT_ON_FEATURES
        is_large = np.count_nonzero(labels) >= _MIN_LARGE_VOXELS * len(labels)
        return _JOINT_IN_LARGE_VOLUMES if is_large else _JOINT_IN_VOLUMES

    def _get_group_weights(self) -> tuple[float, ...]:
        """Return the weight of each of FEATURE_GROUPS, with 0 for a group that is not in `features`."""
        return tuple(float(w) * (group in self.features) for group, w in zip(FEATURE_GROUPS, self.feature_weights))

    def _check_size(self, name: str, odd: bool) -> None:
        size = self._convert_to_tuple(name)
        in_range = all(is_positive(n, Integral) and n <= _MAX_SIDE for n in size)
        if len(size) != 3 or not in_range or (odd and any(n % 2 == 0 for n in size)):
            self._reject_setting(name, f"three {'odd' if odd else 'whole'} numbers from 1 to {_MAX_SIDE}")
        if math.prod(size) > _MAX_VOXELS[name]:
            self._reject_setting(name, f"at most {_MAX_VOXELS[name]:,} voxels")

    def _check_comparison_count(self) -> None:
        patch, search = math.prod(self.patch or ()), math.prod(self.search or ())
        if patch * search > _MAX_COMPARISONS:
            self._reject_setting("search", f"at most {_MAX_COMPARISONS // patch:,} voxels with this patch")

    def _check_features(self) -> None:
        groups, weights = self._convert_to_tuple("features"), self._convert_to_tuple("feature_weights")
        if not groups or any(group not in FEATURE_GROUPS for group in groups):
            self._reject_setting("features", f"one or more of {', '.join(FEATURE_GROUPS)}")
        are_valid = all(weight == 0 or is_positive(weight) for weight in weights)
        if len(weights) != len(FEATURE_GROUPS) or not are_valid:
            self._reject_setting("feature_weights", f"0 or more for each of {', '.join(FEATURE_GROUPS)}")
        if not any(self._get_group_weights()):
            self._reject_setting("feature_weights", "above 0 for at least one of the chosen features")

    def _convert_to_tuple(self, name: str) -> tuple[Any, ...]:
        """Store the setting `name` as a tuple and return it: files hold lists, which are not hashable."""
        if not isinstance(getattr(self, name), list | tuple):
            self._reject_setting(name, "a list")
        object.__setattr__(self, name, tuple(getattr(self, name)))
        return getattr(self, name)

    def _reject_setting(self, name: str, expected: str) -> None:
        reject_setting(name, getattr(self, name), expected)


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings that a method receives, with every default resolved for one problem."""

    in_plane: bool  # a 2D image, or thick slices along z
    patch: Size
    search: Size
    candidates: int
    bandwidth: float
    feature_weights: tuple[float, ...]  # 0 for a group that is not used
    gamma: float
    cost: float
    control_spacing: Size
    alpha: float
    beta: float
    sharpness: float
    background_weight: float
    intensity_prior: bool
    majority_threshold: float  # a label with this fraction of the candidates wins without comparing features

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(group for group, weight in zip(FEATURE_GROUPS, self.feature_weights) if weight)

    def format_summary(self, method: str) -> str:
        """Format the method's name and the settings that it uses, for the log."""
        return ", ".join([method, *(f"{name} {self._format_setting(name)}" for name in METHODS[method].parameters)])

    def _format_setting(self, name: str) -> str:
        """Format one setting in the command line's syntax, in which sizes are x first."""
        value = getattr(self, name)
        if name in SIZE_SETTINGS:
            return "x".join(map(str, value[::-1]))
        return "/".join(map(str, value)) if isinstance(value, tuple) else f"{value:g}"


def _count_features(patch: Size, in_plane: bool, weights: tuple[float, ...]) -> float:
    """Return the number of features of one modality, each counted with its group's weight."""
    neighbors = 3 ** (2 if in_plane else 3) - 1
    voxels, regions = math.prod(patch), len(CONTEXT_RADII) * neighbors
    return math.fsum(w * n for w, n in zip(weights, (voxels, 3 * voxels, regions, regions)))
