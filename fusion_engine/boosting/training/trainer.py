"""Train a model: the channels, the cascade's levels, and the forest."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import call

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.channels import Channels
from fusion_engine.boosting.maps.features import FAR_CHANNELS, NEAR_CHANNELS
from fusion_engine.boosting.maps.intensity import compute_noise_ratio
from fusion_engine.boosting.model.cascade import PLANE_AXES, Level, Node, get_probability_table
from fusion_engine.boosting.model.forest import Forest
from fusion_engine.boosting.model.model import Model
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training.branches import Branch, create_children, is_converged
from fusion_engine.boosting.training.crops import Workspace
from fusion_engine.boosting.training.defaults import needs_pseudo_labels, resolve_settings, resolve_stroke_settings
from fusion_engine.boosting.training.examples import check_examples, has_scribbles
from fusion_engine.boosting.training.forest import fit_forest, import_tree_regressor, rebalance_forest
from fusion_engine.boosting.training.inputs import BinaryExample, Inputs
from fusion_engine.boosting.training.intensity_augmentation import IntensityAugmentation
from fusion_engine.boosting.training.preparation import PreparedPart, prepare_examples
from fusion_engine.boosting.training.rounds import count_rounds, train_classifier
from fusion_engine.boosting.training.strokes import FeatureCache, prepare_strokes
from fusion_engine.runtime.pool import get_thread_count, map_parallel, use_thread_budget
from fusion_engine.runtime.progress import ProgressCallback, track_progress

log = logging.getLogger(__name__)

_MAX_COMPETING_LABELS = 8  # other labels whose estimates a classifier reads; bounds its input count
_CANDIDATE_SCORE = 8  # a label is a candidate at a pixel where its uint8 estimate exceeds this
_MAX_PROBABILITY = 0.998  # clips a score map's probabilities, so that their log-odds are finite


def train_model(examples: Sequence[Example], values: np.ndarray, settings: BoostSettings) -> Model:
    """Train a model on examples whose labels are indices into the label `values`."""
    check_examples(examples, len(values), settings)
    settings = resolve_settings(settings, examples, len(values))
    if needs_pseudo_labels(settings, examples):
        log.info("training one classifier on few strokes for %d labels, with step %d", len(values), settings.step)
        return _train_on_pseudo_labels(examples, values, settings)
    distances = ", ".join(map(str, settings.neighbours or ()))
    context = f"neighbouring slices at {distances}" if distances else "no neighbouring slices"
    log.info("training %s for %d labels, with step %d and %s", settings.method, len(values), settings.step, context)
    has_prior, is_sparse = examples[0].prior is not None, has_scribbles(examples)
    # Densely labelled slices are redundant, but every scribble adds information.
    pixel_count = sum(example.channels[0].size for example in examples) // (settings.step or 1) ** 2
    workspace = Workspace(pixel_count if is_sparse else 0)
    with use_thread_budget():  # limits BLAS to one thread, for reproducibility
        prepared, channels, scale = prepare_examples(examples, len(values), settings)
        augmentation = IntensityAugmentation.from_examples(prepared, channels) if settings.augment else None
        cascade = _CascadeTrainer(prepared, channels, settings, has_prior, augmentation)
        # With partial labels or no augmentation, a low training error may be overfitting.
        stop_early = settings.augment and all(e.mask is None and e.annotated is None for e in examples)
        cascade.train_levels(workspace, stop_early)
        del workspace
        forest = cascade.train_forest() if settings.has_forest else None
    if forest and is_sparse:
        forest = rebalance_forest(forest, prepared, settings)
    values, noise_range = np.asarray(values, np.int64), _compute_noise_range(examples)
    return Model(settings, values, has_prior, scale, noise_range, channels, tuple(cascade.levels), forest)


def train_on_strokes(
    examples: Sequence[Example], values: np.ndarray, settings: BoostSettings, cache: FeatureCache
) -> Model:
    """Train as `train_model` does for few strokes, however many pixels the masks of `examples` hold."""
    check_examples(examples, len(values), settings)
    return _train_on_pseudo_labels(examples, values, resolve_stroke_settings(settings, examples, len(values)), cache)


def _train_on_pseudo_labels(
    examples: Sequence[Example], values: np.ndarray, settings: BoostSettings, cache: FeatureCache | None = None
) -> Model:
    with use_thread_budget():
        prepared, channels, scale = prepare_strokes(examples, len(values), settings, cache)
        is_augmented = settings.augment and settings.normalise
        augmentation = IntensityAugmentation.from_quadrants(prepared, channels) if is_augmented else None
        if augmentation and len(prepared) == 1:  # each use of a tile has only one gain and offset
            prepared *= 2
        cascade = _CascadeTrainer(prepared, channels, settings, False, augmentation)
        cascade.train_levels(Workspace(sum(part.valid_mask.size for part in prepared)), stop_early=False)
    values, noise_range = np.asarray(values, np.int64), _compute_noise_range(examples)
    return Model(settings, values, False, scale, noise_range, channels, tuple(cascade.levels), None)


def _compute_noise_range(examples: Sequence[Example]) -> np.ndarray:
    middle_slices = (example.get_slice(example.channels.shape[1] // 2) for example in examples)
    return np.sort([compute_noise_ratio(planes[0], valid) for planes, valid in middle_slices])[[0, -1]]


class _CascadeTrainer:
    """Trains the levels in turn, appending the volumes of each to the examples' state."""

    def __init__(
        self,
        parts: list[PreparedPart],
        channels: Channels,
        settings: BoostSettings,
        has_prior: bool,
        augmentation: IntensityAugmentation | None,
    ) -> None:
        self.examples, self.channels, self.settings = parts, channels, settings
        self.label_count = len(parts[0].label_fractions)
        self.augmentation = augmentation
        self.levels: list[Level] = []
        labels = range(1, self.label_count)
        self.roots = [Branch(label, history=(self._locate_estimate(label),) if has_prior else ()) for label in labels]
        self.score_maps = [volume for root in self.roots for volume in root.history]

    def train_levels(self, workspace: Workspace, stop_early: bool) -> None:
        """Train up to `settings.level_count` levels. With `stop_early`, stop once all labels have converged."""

        def train_remaining_levels(branches: list[Branch]) -> None:
            while branches:
                branches = self._add_level(branches, workspace, stop_early)

        children = self._add_level(self.roots, workspace, stop_early)
        jobs: list[Callable[[], object]] = [partial(train_remaining_levels, children)]
        # The forest's import is serial and takes as long as half a level, so overlap them. Not with the first
        # level: it may compile kernels, for which Numba imports SciPy, and concurrent imports of it can deadlock.
        if self.settings.has_forest and get_thread_count() > 1:
            jobs.append(import_tree_regressor)
        map_parallel(call, jobs)

    def _add_level(self, branches: list[Branch], workspace: Workspace, stop_early: bool) -> list[Branch]:
        """Train and apply one level. Return the branches of the next level, or none if this one is the last."""
        settings = self.settings
        with track_progress(f"Level {len(self.levels) + 1}", len(branches) * count_rounds(settings)) as advance:
            self.levels.append(self._train_level(branches, workspace, advance))
        is_last = len(self.levels) == settings.level_count
        if not is_last or settings.has_forest:  # otherwise nothing reads its maps
            branches = self._apply_level(self.levels[-1], branches)
        if is_last or (stop_early and all(is_converged(b, self.examples) for b in branches)):
            return []
        return create_children(branches, self.examples, settings)

    def train_forest(self) -> Forest | None:
        volumes = [*self.channels.intensities, *self.score_maps]
        return fit_forest(self.examples, volumes, self.settings, self._create_rng())

    def _train_level(self, branches: list[Branch], workspace: Workspace, advance: ProgressCallback) -> Level:
        plane = len(self.levels) % len(PLANE_AXES) if self.settings.z_cut else 0
        axes, nodes = PLANE_AXES[plane], []
        for index, branch in enumerate(branches):
            examples = [
                BinaryExample(
                    [volume.transpose(axes) for volume in example.volumes],
                    example.label_fractions[branch.label].transpose(axes),
                    branch.select_pixels(example).transpose(axes),
                )
                for example in self.examples
            ]
            inputs, rng = self._select_inputs(branch, plane), self._create_rng(index)
            classifier = train_classifier(examples, inputs, self.settings, workspace, rng, advance)
            nodes.append(Node(branch.label, branch.conditions, classifier))
        return Level(plane, tuple(nodes))

    def _apply_level(self, level: Level, branches: list[Branch]) -> list[Branch]:
        """Apply `level` to the examples, and return `branches` with the new score maps added to their histories."""
        first, normalized = len(self.examples[0].volumes), self.settings.normalise_scores
        map_parallel(lambda e: level.apply_nodes(e.volumes, self.label_count, e.active, normalized), self.examples)
        self.score_maps += range(first, first + len(branches))
        return [replace(b, history=(*b.history, first + i)) for i, b in enumerate(branches)]

    def _locate_estimate(self, label: int) -> int:
        """Return the volume index of the latest estimate of `label`."""
        return len(self.examples[0].volumes) - self.label_count + label

    def _create_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, len(self.levels), *keys])

    def _select_inputs(self, branch: Branch, plane: int) -> Inputs:
        channels, distances = self.channels, self.settings.neighbours or ()
        shifts = [sign * distance for distance in distances for sign in (-1, 1)]
        sources = [(volume, 0) for volume in (*range(channels.softsign_scales.size), *branch.history)]
        sources += [(v, dz) for v in channels.find_indices(*NEAR_CHANNELS) or channels.intensities for dz in shifts[:4]]
        sources += [(v, dz) for v in channels.find_indices(*FAR_CHANNELS) for dz in shifts[2:4]]
        if branch.history:
            sources += [(branch.history[-1], dz) for dz in shifts]
            sources += [(self._locate_estimate(label), 0) for label in self._find_competing_labels(branch.label)]
        superpixels = channels.superpixels and plane == 0
        table = get_probability_table(self.settings.normalise_scores)
        probabilities = np.clip(table, 1 - _MAX_PROBABILITY, _MAX_PROBABILITY)
        return Inputs(
            sources=sources + [(channels.count - 1, 0)] * superpixels,
            superpixels=superpixels,
            images=tuple(channels.intensities),
            scores=branch.history,
            log_odds=np.log(probabilities / (1 - probabilities)),
            augmentation=self.augmentation,
        )

    def _find_competing_labels(self, label: int) -> list[int]:
        """Return the other labels that `label` is most often confused with."""
        others = [other for other in range(1, self.label_count) if other != label]
        if len(others) <= _MAX_COMPETING_LABELS:
            return others
        overlap = np.zeros(self.label_count)
        for example in self.examples:
            candidates = example.volumes[self._locate_estimate(label)] > _CANDIDATE_SCORE
            overlap += example.label_fractions[:, candidates].sum(axis=1)
        return sorted(others, key=lambda other: -overlap[other])[:_MAX_COMPETING_LABELS]
