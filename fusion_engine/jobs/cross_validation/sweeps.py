"""The parameter sweeps of `tune`. The ranges follow the label fusion papers, and scale with the defaults.

A point's `tick` and `curve` are part of its variant's name, which the run hash and the stored trials include.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.registry import METHODS
from fusion_engine.fusion.settings import FEATURE_GROUPS, ResolvedSettings, Size
from fusion_engine.io.manifest import Row
from fusion_engine.io.scans import load_frames
from fusion_engine.jobs.cross_validation.subjects import get_subject
from fusion_engine.multiatlas.settings import SegmentSettings


class SweepPoint(NamedTuple):
    """One combination of settings: its x-axis label, the options that it sets, and the curve that it is plotted on."""

    tick: str
    options: dict[str, Any]
    curve: str = ""


@dataclass(frozen=True)
class Baseline:
    """One method's settings as resolved for a sample problem; its sweeps vary around them."""

    fusion: ResolvedSettings
    atlas_count: int

    @classmethod
    def from_settings(cls, settings: SegmentSettings, sample: FusionProblem) -> Self:
        labels = sample.labels[: settings.registration.atlas_count]
        problem = replace(sample, labels=labels, slicewise=settings.registration.slicewise)
        return cls(settings.fusion.resolve_defaults(problem), len(labels))

    def list_sizes(self, option: str, sides: Sequence[int], **fixed_options: Any) -> list[SweepPoint]:
        """List one point per side length: a square for in-plane fusion, otherwise a cube."""
        sizes: list[Size] = [(1 if self.fusion.in_plane else side, side, side) for side in sides]
        return [SweepPoint("x".join(map(str, size[::-1])), {option: size, **fixed_options}) for size in sizes]


@dataclass(frozen=True)
class Sweep:
    """A range of settings to try, and the methods that it applies to."""

    axis_label: str
    list_points: Callable[[Baseline], list[SweepPoint]]
    default_methods: tuple[str, ...]  # swept unless the user names methods
    parameter: str | None = None  # the sweep has no effect on a method that does not use this setting

    def supports_method(self, method: str) -> bool:
        return self.parameter is None or self.parameter in METHODS[method].parameters


def build_sample_problem(rows: Sequence[Row], folds: dict[str, int]) -> FusionProblem:
    """Build an all-zero problem with the first row's geometry, and the atlas count that it has when held out."""
    first, frames = rows[0], load_frames(rows[0])
    grid = find_canonical_reordering(frames[0].grid).grid
    phases = Counter(row.phase for row in rows if folds[get_subject(row)] != folds[get_subject(first)])
    count = phases[first.phase] if first.phase and phases[first.phase] else phases.total()
    placeholder = np.broadcast_to(np.float32(0), (len(frames[0].channels), *grid.shape))
    labels = np.broadcast_to(np.uint8(0), (count * len(frames), *grid.shape))
    return FusionProblem(placeholder, placeholder[None], labels, 2, grid.spacing)


def _list_candidate_counts(baseline: Baseline) -> list[SweepPoint]:
    """Keep 10% to 80% of the patches in the search windows of all atlases."""
    max_count = baseline.atlas_count * math.prod(baseline.fusion.search)
    counts = dict.fromkeys(max(1, round(max_count * tenths / 10)) for tenths in range(1, 9))
    return [SweepPoint(str(count), {"candidates": count}) for count in counts]


def _list_bandwidths(baseline: Baseline) -> list[SweepPoint]:
    widths = [baseline.fusion.bandwidth * 2.0**power for power in range(-4, 4)]
    return [SweepPoint(f"{width:.3g}", {"bandwidth": width}) for width in widths]


def _list_svm_parameters(baseline: Baseline) -> list[SweepPoint]:
    gammas = [baseline.fusion.gamma * 2.0**power for power in range(-6, 5, 2)]
    return [
        SweepPoint(f"{gamma:.3g}", {"gamma": gamma, "cost": cost}, f"C = {cost:g}")
        for cost, gamma in product([2.0**power for power in range(-5, 2, 2)], gammas)
    ]


def _list_joint_parameters(_: Baseline) -> list[SweepPoint]:
    return [
        SweepPoint(f"{beta:g}", {"alpha": alpha, "beta": beta}, f"α = {alpha:g}")
        for alpha, beta in product((0.05, 0.1, 0.15, 0.5), (0.5, 1.0, 1.5, 2.0, 2.5))
    ]


def _list_atlas_counts(baseline: Baseline) -> list[SweepPoint]:
    counts = [count for count in (1, 2, 5, 10, 20, 30, 40, 60) if count < baseline.atlas_count]
    return [SweepPoint(str(count), {"atlas_count": count}) for count in (*counts, baseline.atlas_count)]


def _list_feature_sets(_: Baseline) -> list[SweepPoint]:
    first, *others = FEATURE_GROUPS
    subsets = {first: (first,), **{f"+ {name}": (first, name) for name in others}}
    return [SweepPoint(name, {"features": groups}) for name, groups in (subsets | {"all": FEATURE_GROUPS}).items()]


def _list_feature_weights(baseline: Baseline) -> list[SweepPoint]:
    points = []
    for group, factor in product(baseline.fusion.features, (0.25, 0.5, 1, 2, 4)):
        pairs = zip(FEATURE_GROUPS, baseline.fusion.feature_weights)
        weights = tuple(weight * (factor if name == group else 1) for name, weight in pairs)
        points.append(SweepPoint(f"×{factor:g}", {"feature_weights": weights}, group))
    return points


def _list_off_on(option: str) -> list[SweepPoint]:
    return [SweepPoint("off", {option: False}), SweepPoint("on", {option: True})]


def _list_control_spacings(baseline: Baseline) -> list[SweepPoint]:
    return baseline.list_sizes("control_spacing", (2, 3, 4, 5))


def _list_windows(option: str, sides: Sequence[int], baseline: Baseline, **fixed_options: Any) -> list[SweepPoint]:
    """List window sizes, without the largest for 3D fusion, where a cube costs far more than a square."""
    return baseline.list_sizes(option, sides if baseline.fusion.in_plane else sides[:-1], **fixed_options)


SWEEPS = {
    "candidates": Sweep("Candidates kept, M", _list_candidate_counts, ("pbaf", "svmaf"), "candidates"),
    "bandwidth": Sweep("Bandwidth, h", _list_bandwidths, ("pb", "pbaf"), "bandwidth"),
    "svm": Sweep("γ", _list_svm_parameters, ("svmaf",), "gamma"),
    "control-spacing": Sweep("Control spacing", _list_control_spacings, ("svmaf",), "control_spacing"),
    "atlases": Sweep("Atlases", _list_atlas_counts, ("pbaf", "svmaf", "jlf")),
    "patch": Sweep("Patch size", partial(_list_windows, "patch", (3, 5, 7, 9)), ("pb", "jlf"), "patch"),
    "search": Sweep("Search window", partial(_list_windows, "search", (1, 3, 5, 7, 9)), ("pb", "jlf"), "search"),
    "joint": Sweep("β", _list_joint_parameters, ("jlf",), "beta"),
    "affine": Sweep(
        "Search window, after affine registration alone",
        partial(_list_windows, "search", (5, 7, 9, 13), registration="affine"),
        ("pbaf",),
        "search",
    ),
    "features": Sweep("Feature groups", _list_feature_sets, ("pbaf",), "features"),
    "weights": Sweep("Weight of one feature group", _list_feature_weights, ("pbaf",), "feature_weights"),
    "refine": Sweep("Registering again", lambda _: _list_off_on("refine"), ("pbaf", "jlf")),
    "graph-cut": Sweep("Graph cuts", lambda _: _list_off_on("graph_cut"), ("pbaf", "svmaf", "jlf")),
}
