"""The `tune` job: sweep settings on held-out atlases, then try each method's best values together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.analysis.statistics import run_paired_test
from fusion_engine.analysis.trials import Trials
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.cross_validation.experiment import Experiment, Variants
from fusion_engine.jobs.cross_validation.folds import select_held_out_rows
from fusion_engine.jobs.cross_validation.sweeps import SWEEPS, Baseline, SweepPoint
from fusion_engine.jobs.outputs import OutputGuard, Table
from fusion_engine.multiatlas.choices import choose_settings
from fusion_engine.multiatlas.settings import SegmentSettings, write_settings
from fusion_engine.reporting.plots import plot_sweep
from fusion_engine.runtime.errors import UsageError

SETTINGS_FILE = "settings.toml"


@dataclass(frozen=True)
class SweepPlan:
    """The baseline settings of each method, and the points of each (sweep, method) pair."""

    baselines: Variants
    sweeps: dict[tuple[str, str], list[SweepPoint]]

    def build_variants(self) -> Variants:
        return self.baselines | {
            _format_variant_name(sweep, method, point): self.baselines[method].apply_options(**point.options)
            for (sweep, method), points in self.sweeps.items()
            for point in points
        }

    def list_files(self) -> list[str]:
        plots = [f"{sweep}_{method}.png" for sweep, method in self.sweeps]
        return [SETTINGS_FILE, "sweeps.csv", *plots]

    def combine_gains(self, trials: Trials) -> Variants:
        """Return one variant per method that combines the best point of each sweep that beat the baseline.

        Where two points set the same option, the higher Dice wins. Variants that are already in the plan are omitted.
        """
        gains = defaultdict(list)
        for (sweep, method), points in self.sweeps.items():
            scored = [(trials.compute_mean(_format_variant_name(sweep, method, point)), point) for point in points]
            score, point = max(scored, key=lambda pair: pair[0])
            if score > trials.compute_mean(method):
                gains[method].append((score, point.options))
        combined = {}
        for method, method_gains in gains.items():
            options: dict[str, Any] = {}
            for _, point_options in sorted(method_gains, key=lambda pair: -pair[0]):
                options |= point_options if options.keys().isdisjoint(point_options) else {}
            combined[f"{method} combined"] = self.baselines[method].apply_options(**options)
        existing = set(self.build_variants().values())
        return {name: settings for name, settings in combined.items() if settings not in existing}


def choose_slicewise(settings: SegmentSettings, atlases: AtlasSource) -> SegmentSettings:
    """Set `slicewise` as `segment` would for `atlases`, since it decides whether the swept windows are 2D or 3D."""
    if settings.registration.slicewise is not None:
        return settings
    options = {} if settings.registration.hounsfield is None else {"hounsfield": settings.registration.hounsfield}
    return settings.apply_options(slicewise=choose_settings(atlases.load_scans(), options).options.get("slicewise"))


def plan_sweeps(
    base: SegmentSettings, sample: FusionProblem, sweeps: Sequence[str], methods: Sequence[str]
) -> SweepPlan:
    """Plan `sweeps` (if empty, all that apply) for `methods` (if empty, each sweep's defaults)."""
    if unknown := [name for name in sweeps if name not in SWEEPS]:
        raise UsageError(f"unknown sweep {unknown[0]!r}; the sweeps are {', '.join(SWEEPS)}")
    baselines = {method: base.apply_options(method=method) for method in methods}
    points = {}
    for name in sweeps or SWEEPS:
        swept_methods = list(filter(SWEEPS[name].supports_method, methods or SWEEPS[name].default_methods))
        if sweeps and not swept_methods:
            raise UsageError(f"the {name} sweep changes nothing for {', '.join(methods)}")
        for method in swept_methods:
            baseline = baselines.setdefault(method, base.apply_options(method=method))
            points[name, method] = SWEEPS[name].list_points(Baseline.from_settings(baseline, sample))
    return SweepPlan(baselines, points)


def tune_settings(
    atlases: AtlasSource, folds: dict[str, int], plan: SweepPlan, subject_count: int, out: Path, options: BatchOptions
) -> Table:
    """Run `plan` and its combined variants, write the results to `out`, and return each sweep's best row."""
    guard = OutputGuard([*options.named_files, *atlases.list_files()], options.overwrite)
    rows = select_held_out_rows(atlases.rows, folds, subject_count)
    experiment = Experiment(atlases, plan.build_variants(), folds, CardiacLabels())
    experiment.check_outputs(rows, out, plan.list_files(), guard)
    trials = experiment.run_trials(rows, out, options)
    if combined := plan.combine_gains(trials):
        combined_trials = replace(experiment, variants=combined).run_trials(rows, out / "combined", options)
        trials = Trials(trials.records + combined_trials.records, trials.roles)
    return write_results(plan, combined, trials, out, guard)


def write_results(plan: SweepPlan, combined: Variants, trials: Trials, out: Path, guard: OutputGuard) -> Table:
    """Write sweeps.csv, the plots and the best settings, and return each sweep's best row."""
    variants = plan.build_variants() | combined

    def build_row(sweep: str, method: str, setting: str, name: str) -> dict[str, Any]:
        test = run_paired_test(trials.compute_scores(name), trials.compute_scores(method))
        statistics = {"dice": trials.compute_mean(name), "gain": test.difference, "p": test.p}
        return {"sweep": sweep, "method": method, "setting": setting, **statistics}

    groups = [[build_row("start", method, "", method)] for method in plan.baselines]
    for (sweep, method), points in plan.sweeps.items():
        names = [_format_variant_name(sweep, method, point) for point in points]
        groups.append([build_row(sweep, method, _format_point(point), name) for point, name in zip(points, names)])
        curves = defaultdict(list)
        for point, row in zip(points, groups[-1]):
            curves[point.curve].append(row["dice"])
        ticks = list(dict.fromkeys(point.tick for point in points))
        with guard.write_atomically(out / f"{sweep}_{method}.png") as staged_path:
            title = f"{method}; subjects held out: {len(trials.subjects)}"
            plot_sweep(staged_path, SWEEPS[sweep].axis_label, ticks, curves, title)
    groups += [[build_row("combined", variants[name].fusion.method, "", name)] for name in combined]
    guard.write_table(out / "sweeps.csv", [row for group in groups for row in group])
    with guard.write_atomically(out / SETTINGS_FILE) as staged_path:
        write_settings(staged_path, variants[max(variants, key=trials.compute_mean)])
    return [max(group, key=lambda row: row["dice"]) for group in groups]


def _format_point(point: SweepPoint) -> str:
    return ", ".join(filter(None, (point.curve, point.tick)))


def _format_variant_name(sweep: str, method: str, point: SweepPoint) -> str:
    return f"{method} {sweep} {_format_point(point)}"
