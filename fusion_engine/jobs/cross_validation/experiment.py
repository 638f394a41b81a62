"""Segment held-out atlases with several variants of the settings, sharing registrations between variants."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusion_engine.analysis.clinical import CardiacLabels, ChamberVolumes, measure_chambers
from fusion_engine.analysis.trials import Trial, Trials
from fusion_engine.core.images import LabelMap, Scan
from fusion_engine.io.manifest import Row
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions, Outcome, RowWorker, Worker
from fusion_engine.jobs.batch.records import SummaryRow, write_json
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.jobs.cross_validation.subjects import get_subject
from fusion_engine.jobs.cross_validation.truth import Truth
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.jobs.subject_cache import SubjectCache
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame, Segmenter
from fusion_engine.multiatlas.postprocessing import apply_graph_cut
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.runtime.errors import InputError, UsageError
from fusion_engine.runtime.pool import check_cancelled

type Variants = dict[str, SegmentSettings]  # by name

# The stored keys of a `Trial`, in the order of its fields. Resuming an existing directory depends on them.
_TRIAL_KEYS = ("variant", "subject", "id", "frame", "phase", "labels", "chambers", "true_chambers")


@dataclass
class IncompleteRunError(Exception):
    """Some rows failed or belong to another shard, so means over the remaining rows would be biased."""

    summary: list[SummaryRow]


@dataclass(frozen=True)
class Experiment:
    """A `Job` whose targets are atlases. It segments each from the atlases outside its fold, once per variant."""

    atlases: AtlasSource
    variants: Variants
    folds: dict[str, int]  # fold number by subject
    roles: CardiacLabels

    def get_settings(self) -> dict[str, Any]:
        variants = {name: settings.to_options() for name, settings in self.variants.items()}
        roles = {"cavity": self.roles.cavity, "myocardium": self.roles.myocardium}
        roles["right_cavity"] = self.roles.right_cavity
        return {"variants": variants, "folds": self.folds, "roles": roles} | self.atlases.hash_rows()

    def list_inputs(self) -> list[Path]:
        return self.atlases.list_files()

    def list_outputs(self, row: Row) -> list[str]:
        return [f"trials/{row.stem}.json"]

    def load_worker(self) -> Worker:
        atlases = self.atlases.load_scans()
        experiment = replace(self, variants=_complete_registration(self.variants, atlases))
        segmenter = Segmenter(atlases, next(iter(experiment.variants.values())).registration)
        truths = {atlas.id: Truth.from_atlas(atlas) for atlas in atlases}
        self._check_roles(segmenter.label_values.tolist())
        atlas_folds = [self.folds[atlas.subject or atlas.id] for atlas in segmenter.atlas_infos]

        def start_subject(rows: Sequence[Row]) -> RowWorker:
            held_out_fold = self.folds[get_subject(rows[0])]
            excluded = frozenset(index for index, fold in enumerate(atlas_folds) if fold == held_out_fold)
            targets = [_to_target(row) for row in rows]
            subject = SubjectCache(Library(segmenter, excluded_indices=excluded), targets)
            return partial(experiment._score_row, segmenter, truths, subject)

        return Worker(start_subject)

    def check_outputs(self, rows: Sequence[Row], out: Path, names: Iterable[str], guard: OutputGuard) -> None:
        """Before the work, reject the files `names` in `out` if they are unwritable or cannot be from this experiment.

        They are written after all trials of `rows`, so with a trial missing they have another origin. With none
        missing there is nothing to compute, and `guard` compares their content when they are written.
        """
        is_complete = all((out / name).exists() for row in rows for name in self.list_outputs(row))
        for name in names:
            guard.check_reusable(out / name, lambda _: is_complete)

    def run_trials(self, rows: Sequence[Row], out: Path, options: BatchOptions) -> Trials:
        """Run or resume the batch in `out`, and return its trials. Raise `IncompleteRunError` if a row has none."""
        summary = run_batch(self, rows, out, options)
        if len(summary) < len(rows) or any(row["status"] == "failed" for row in summary):
            raise IncompleteRunError(summary)
        trials: list[Trial] = []
        for row in rows:
            text = (out / self.list_outputs(row)[0]).read_text(encoding="utf-8")
            trials += map(_deserialize_trial, json.loads(text)["trials"])
        variant_indices = {name: index for index, name in enumerate(self.variants)}
        return Trials(sorted(trials, key=lambda trial: variant_indices[trial.variant]), self.roles)

    def _check_roles(self, label_values: list[int]) -> None:
        """Check that the atlases have each role's label, and at most one ED and one ES row per subject."""
        path = self.atlases.path
        if missing := [label for label in self.roles.labels if label not in label_values]:
            raise UsageError(
                f"{path} has no label {missing[0]}; its labels are {', '.join(map(str, label_values[1:]))}"
            )
        for (subject, phase), count in Counter((get_subject(row), row.phase) for row in self.atlases.rows).items():
            if self.roles.labels and phase in ("ED", "ES") and count > 1:
                raise InputError(f"{path}: subject {subject} has {count} {phase} rows; clinical measures need one")

    def _score_row(
        self, segmenter: Segmenter, truths: dict[str, Truth], subject: SubjectCache, row: Row, out: Path
    ) -> Outcome:
        """Segment each labelled frame of `row` with every variant, and write the trials as JSON.

        `truths` is by atlas id: unlike the row's label file, it has the label values of the whole set.
        """
        frames, trials = subject.get_frames(_to_target(row)), []
        is_partial = any(truth.mask is not None or truth.annotated_values is not None for truth in truths.values())
        for number, frame in enumerate(frames, 1):
            if (atlas_id := f"{row.id}_frame{number}" if len(frames) > 1 else row.id) not in truths:
                continue
            truth = truths[atlas_id].restore_orientation(frame.grid)
            frame_number, phase = (number, None) if len(frames) > 1 else (row.frame, row.phase)
            true_chambers = truth.measure_chambers(self.roles)
            for names, labels in self._segment_variants(segmenter, frame, subject.get_alignment(row), is_partial):
                measures = truth.score_labels(labels), measure_chambers(labels, self.roles), true_chambers
                trials += [Trial(name, get_subject(row), row.id, frame_number, phase, *measures) for name in names]
        records = [dict(zip(_TRIAL_KEYS, trial, strict=True)) for trial in trials]
        write_json(out / self.list_outputs(row)[0], {"trials": records})
        return Outcome()

    def _segment_variants(
        self, segmenter: Segmenter, target: Scan, alignment: InitialAlignment, is_partial: bool
    ) -> Iterator[tuple[list[str], LabelMap]]:
        """Yield the names of the variants with equal settings, and their labels.

        Variants that differ only in fusion settings or atlas count share one registration. If the atlas set
        `is_partial`, selection must cover every label, so a smaller selection is not a prefix of a larger one.
        """
        groups: dict[Any, dict[SegmentSettings, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, settings in self.variants.items():
            group_key = settings.registration
            # Refinement registers to the atlases' consensus, so its result depends on their count.
            if not (is_partial or group_key.should_refine(group_key.is_slicewise(target.grid))):
                group_key = replace(group_key, atlas_count=1)
            groups[group_key][settings].append(name)
        for registration, group in groups.items():
            max_count = max(settings.registration.atlas_count for settings in group)
            registered = segmenter.register_atlases(target, alignment, replace(registration, atlas_count=max_count))
            for settings, names in group.items():
                check_cancelled()
                count = settings.registration.atlas_count
                selected = registered if count == max_count else _keep_best_atlases(registered, count)
                result = selected.fuse_labels(settings.fusion)
                if settings.graph_cut:
                    [result] = apply_graph_cut([result], [target])
                yield names, result.get_labels()


def _complete_registration(variants: Variants, atlases: Sequence[Scan]) -> Variants:
    """Fill in the registration settings that `variants` leave open, as `segment` would for `atlases`.

    The fusion settings are what the variants compare, so they stay as given.
    """
    from fusion_engine.multiatlas.choices import choose_settings

    def list_given(settings: RegistrationSettings) -> dict[str, Any]:
        return {name: value for name, value in vars(settings).items() if value is not None}

    given = list_given(next(iter(variants.values())).registration)
    choices = choose_settings(atlases, {name: given[name] for name in ("slicewise", "hounsfield") if name in given})
    chosen = SegmentSettings().apply_options(**choices.options).registration
    return {
        name: replace(settings, registration=replace(chosen, **list_given(settings.registration)))
        for name, settings in variants.items()
    }


def _to_target(row: Row) -> Row:
    """Remove the mask: it marks where an atlas is labelled, but it would restrict the segmentation of a target."""
    return replace(row, mask=None)


def _keep_best_atlases(registered: RegisteredFrame, count: int) -> RegisteredFrame:
    problem = registered.problem  # its atlases are sorted by decreasing similarity
    return replace(registered, problem=replace(problem, atlases=problem.atlases[:count], labels=problem.labels[:count]))


def _deserialize_trial(record: dict[str, Any]) -> Trial:
    variant, subject, row_id, frame, phase, labels, volumes, true_volumes = (record[key] for key in _TRIAL_KEYS)
    labels = {int(label): measures for label, measures in labels.items()}
    return Trial(
        variant, subject, row_id, frame, phase, labels, ChamberVolumes(*volumes), ChamberVolumes(*true_volumes)
    )
