"""Train the corrector's stages on held-out atlases, and keep those that improve the cross-validated Dice."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.model.model import Model
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training import trainer as boosting
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.multiatlas.corrector.canonical_pose import CanonicalPose
from fusion_engine.multiatlas.corrector.held_out import HeldOutFrame, compute_mean_dice
from fusion_engine.multiatlas.corrector.model import (
    Corrector,
    apply_booster,
    blend_with_prior,
    build_boosting_example,
    find_small_components,
    remove_small_components,
    smooth_across_slices,
)
from fusion_engine.multiatlas.corrector.reranker_training import RERANKER_FOLD_COUNT, cross_validate_reranker
from fusion_engine.multiatlas.mirroring import MirrorPairs, build_opposite_indices
from fusion_engine.multiatlas.presets import DEFAULT_PRESET, Preset
from fusion_engine.network.patches import NetworkExample
from fusion_engine.network.training import train_fold_networks
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)

_MAX_LEAVE_ONE_OUT_SUBJECTS = 6  # up to this many get a fold each, so that a network trains on all but one
_STRONG_AUGMENTATION_STEPS = 150  # per subject; at about this many, strong and standard augmentation scored alike
_FEW_SUBJECTS_STEP_FACTOR = 1.5  # their slices are augmented strongly, which needs more steps
_NETWORK_WEIGHTS = (0.9, 0.75, 0.6, 0.45, 0.3)  # the candidates for `Corrector.network_weight`
_NEIGHBOR_WEIGHTS = (0.0, 0.2)  # those for `Corrector.neighbor_weight`
_MAX_SPECK_FRACTION = 0.02  # of a label's voxels; manual labels have stray voxels, which are not islands
_MAX_FRAGMENTED_FRACTION = 0.2  # a label counts as one component if fewer atlases than this have islands of it
_MIN_DICE_GAIN = 0.0005  # a stage that gains less is not worth its prediction time
_ANATOMY_PIXELS = {True: 72, False: 48}  # by `is_slicewise`: the anatomy's width, so that an input patch contains it
_MIN_PIXEL_RATIO, _MAX_PIXEL_RATIO = 0.4, 1.25  # to the scans' pixel size: finer adds no detail, coarser loses some
# Above either, the re-ranker is trained instead: the other stages hold a few copies of voxels × labels.
_MAX_LABEL_COUNT, _MAX_PROBABILITY_COUNT = 16, 200_000_000
_RERANKER_STEPS = 1000  # at a `step_factor` of 1
_MAX_UNANNOTATED_PROBABILITY = 0.05  # below it, a partly annotated atlas's label 0 is taken for the background
_BOOST_SETTINGS = BoostSettings(method="ikb", normalise=False, step=1, neighbours=(1,), features=False, fake_3d=0)


class _StageSelector:
    """Holds each frame's out-of-fold probabilities after the stages accepted so far, and each stage's mean Dice."""

    def __init__(self, frames: Sequence[HeldOutFrame], examples: Sequence[NetworkExample]) -> None:
        self.frames, self.examples = frames, examples
        self.subjects = np.unique([frame.subject for frame in frames], return_inverse=True)[1]
        self.probabilities = [example.prior for example in examples]
        self._best_score = self.score_probabilities(self.probabilities)
        self.scores: dict[str, float] = {}

    def score_probabilities(self, probabilities: Sequence[np.ndarray]) -> float:
        return compute_mean_dice(self.frames, [maps.argmax(axis=0).astype(np.uint8) for maps in probabilities])

    def try_stage(self, name: str, probabilities: list[np.ndarray], report_key: str = "") -> bool:
        """Score a stage's `probabilities`, adopt them if they gain enough, and return whether they did.

        The score is stored in the library file under `report_key`, which defaults to `name`.
        """
        self.scores[report_key or name] = score = self.score_probabilities(probabilities)
        if is_accepted := accept_stage(name, self._best_score, score):
            self.probabilities, self._best_score = probabilities, score
        return is_accepted


class Validation(NamedTuple):
    """A corrector (None if no stage is kept), each frame's out-of-fold result, and each stage's mean Dice."""

    corrector: Corrector | None
    results: list[Probabilities]
    scores: dict[str, float]


def train_corrector(
    frames: Sequence[HeldOutFrame],
    pose: CanonicalPose,
    step_count: int | None,
    preset: Preset = DEFAULT_PRESET,
    mirror_pairs: MirrorPairs | None = None,
) -> Validation:
    """Train the stages on `frames`, and on their mirror images if there are `mirror_pairs`."""
    fused = [frame.fused.probabilities for frame in frames]
    untrained = Validation(None, fused, {"fusion": score_results(frames, fused)})
    tables = [frame.annotated for frame in frames if frame.annotated is not None]
    if len(tables) == len(frames) and not np.any(tables, axis=0).all():  # the stages would learn to erase that label
        log.info("no corrector is trained: a label is annotated in too few subjects to be cross-validated")
        return untrained
    label_count, voxel_count = frames[0].fused.label_count, sum(frame.reference.indices.size for frame in frames)
    if label_count > _MAX_LABEL_COUNT or label_count * voxel_count > _MAX_PROBABILITY_COUNT:
        step_count = round(preset.step_factor * _RERANKER_STEPS) if step_count is None else step_count
        return _try_reranker(untrained, frames, pose, step_count) if step_count else untrained
    if step_count is None:
        has_few_subjects = len({frame.subject for frame in frames}) <= _MAX_LEAVE_ONE_OUT_SUBJECTS
        factor = _FEW_SUBJECTS_STEP_FACTOR if has_few_subjects and pose.is_slicewise else 1
        step_count = round(factor * preset.count_steps(len(frames)))
    empty = _create_empty_corrector(frames, pose)
    stages = _StageSelector(frames, [build_training_example(empty, frame) for frame in frames])
    corrector = _try_networks(empty, stages, step_count, preset, mirror_pairs) if step_count else empty
    corrector = _try_island_removal(_try_boosting(corrector, stages) if preset.tries_boosting else corrector, stages)
    scores = untrained.scores | stages.scores
    if corrector is empty:
        return untrained._replace(scores=scores)
    return Validation(corrector, list(map(Probabilities.from_dense, stages.probabilities)), scores)


def score_results(frames: Sequence[HeldOutFrame], results: Sequence[Probabilities]) -> float:
    return compute_mean_dice(frames, [result.label_indices for result in results])


def accept_stage(name: str, previous_score: float, score: float) -> bool:
    """Return and log whether the stage `name` gains enough mean Dice to be kept."""
    is_accepted = score >= previous_score + _MIN_DICE_GAIN
    log.info("%s: mean Dice %.4f to %.4f, %s", name, previous_score, score, "kept" if is_accepted else "rejected")
    return is_accepted


def assign_network_folds(subjects: Sequence[int], network_count: int) -> np.ndarray:
    """Return, for each of `subjects`, the index of the network that is not trained on it."""
    return np.unique(subjects, return_inverse=True)[1] % network_count


def build_training_example(corrector: Corrector, frame: HeldOutFrame) -> NetworkExample:
    """Add the reference to the corrector's input. Voxels without an intensity are not learned from."""
    masks = [mask for mask in (frame.known, frame.fused.valid) if mask is not None]
    known = np.logical_and.reduce(masks) if masks else None
    example = corrector.build_example(frame.fused)
    return replace(example, labels=frame.reference.indices, known=known, annotated=frame.annotated)


def add_mirrored_examples(
    examples: Sequence[NetworkExample], pose: CanonicalPose, label_values: np.ndarray, pairs: MirrorPairs | None
) -> list[NetworkExample]:
    """Return `examples`, followed by their mirror images unless `pairs` is None."""
    if pairs is None:
        return list(examples)
    opposite = build_opposite_indices(label_values, pairs)
    return [*examples, *(example.mirror(pose.lateral_axis, opposite) for example in examples)]


def _try_reranker(
    untrained: Validation, frames: Sequence[HeldOutFrame], pose: CanonicalPose, step_count: int
) -> Validation:
    folds = assign_network_folds([frame.subject for frame in frames], RERANKER_FOLD_COUNT)
    if not (trained := cross_validate_reranker(frames, folds, step_count)):
        log.info("re-ranker: skipped for lack of training data")
        return untrained
    reranker, results = trained
    scores = untrained.scores | {"re-ranker": score_results(frames, results)}
    if not accept_stage("re-ranker", scores["fusion"], scores["re-ranker"]):
        return untrained._replace(scores=scores)
    return Validation(Corrector(pose, reranker=reranker), results, scores)


def _try_networks(
    corrector: Corrector, stages: _StageSelector, step_count: int, preset: Preset, pairs: MirrorPairs | None
) -> Corrector:
    examples, subject_count = stages.examples, int(stages.subjects.max()) + 1
    is_leave_one_out = subject_count <= _MAX_LEAVE_ONE_OUT_SUBJECTS
    fold_count, shared_fraction = (
        (subject_count, 0) if is_leave_one_out else (preset.fold_count, preset.shared_fraction)
    )
    folds = assign_network_folds(stages.subjects.tolist(), fold_count).tolist()
    training_set = add_mirrored_examples(examples, corrector.pose, stages.frames[0].reference.values, pairs)
    training_folds = folds * (len(training_set) // len(folds))
    is_strong = step_count >= _STRONG_AUGMENTATION_STEPS * subject_count
    networks = train_fold_networks(training_set, training_folds, step_count, shared_fraction, is_strong)
    trained, is_slicewise = replace(corrector, networks=tuple(networks)), corrector.pose.is_slicewise
    if pairs is not None and is_slicewise:  # a volume's second prediction would add too much time
        opposite = build_opposite_indices(stages.frames[0].reference.values, pairs)
        trained = replace(trained, opposite_indices=tuple(opposite.tolist()))
    predictions = map_parallel(
        lambda i: trained.select_network(folds[i]).apply_networks(examples[i]), range(len(folds))
    )

    def blend_predictions(weight: float, neighbor_weight: float) -> list[np.ndarray]:
        return [
            blend_with_prior(example, smooth_across_slices(example, predicted, neighbor_weight), weight)
            for example, predicted in zip(examples, predictions)
        ]

    candidates = product(_NETWORK_WEIGHTS, _NEIGHBOR_WEIGHTS if is_slicewise else [0.0])
    weight, neighbor_weight = max(candidates, key=lambda pair: stages.score_probabilities(blend_predictions(*pair)))
    is_accepted = stages.try_stage("networks", blend_predictions(weight, neighbor_weight))
    return replace(trained, network_weight=weight, neighbor_weight=neighbor_weight) if is_accepted else corrector


def _try_boosting(corrector: Corrector, stages: _StageSelector) -> Corrector:
    """Score KernelBoost by two-fold cross-validation. If it gains, train it again on all frames."""
    examples, folds, priors = stages.examples, stages.subjects % 2, stages.probabilities
    try:
        boosters = [_train_booster(_exclude_fold(examples, folds, k), _exclude_fold(priors, folds, k)) for k in (0, 1)]
    except InputError as error:  # for example, a label has no low-confidence voxel in one fold
        log.info("KernelBoost: skipped for lack of training data (%s)", error)
        return corrector
    corrected = list(map(apply_booster, [boosters[fold] for fold in folds], examples, priors))
    is_accepted = stages.try_stage("KernelBoost", corrected)
    return replace(corrector, booster=_train_booster(examples, priors)) if is_accepted else corrector


def _try_island_removal(corrector: Corrector, stages: _StageSelector) -> Corrector:
    references = [(frame, frame.complete_reference()) for frame in stages.frames]

    def is_single_component(label: int) -> bool:
        # The fusion's labels connect the known parts of a structure, but an island of theirs is not the atlas's.
        is_fragmented = [
            np.count_nonzero(frame.reference.indices[find_small_components(completed == label)])
            > _MAX_SPECK_FRACTION * np.count_nonzero(frame.reference.indices == label)
            for frame, completed in references
            if frame.annotated is None or frame.annotated[label]
        ]
        return bool(np.mean(is_fragmented) < _MAX_FRAGMENTED_FRACTION)

    labels = tuple(filter(is_single_component, range(1, len(stages.probabilities[0]))))
    corrected = [remove_small_components(labels, probabilities) for probabilities in stages.probabilities]
    is_accepted = stages.try_stage("island removal", corrected, report_key="removing strays")
    return replace(corrector, single_component_labels=labels) if is_accepted else corrector


def _exclude_fold[T](items: Sequence[T], folds: np.ndarray, fold: int) -> list[T]:
    return [item for item, item_fold in zip(items, folds) if item_fold != fold]


def _train_booster(examples: Sequence[NetworkExample], priors: Sequence[np.ndarray]) -> Model:
    boosting_examples = list(map(build_boosting_example, map(_mask_unknown_voxels, examples, priors), priors))
    return boosting.train_model(boosting_examples, np.arange(len(priors[0])), _BOOST_SETTINGS)


def _mask_unknown_voxels(example: NetworkExample, prior: np.ndarray) -> NetworkExample:
    """Exclude the voxels whose label may be unannotated from `example.mask`: KernelBoost needs one label per voxel.

    They are selected by `prior`. Excluding those with label 0 instead would leave no background samples.
    """
    masks = [mask for mask in (example.mask, example.known) if mask is not None]
    if example.annotated is not None:
        masks.append(prior[~example.annotated].sum(axis=0) < _MAX_UNANNOTATED_PROBABILITY)
    return replace(example, mask=np.logical_and.reduce(masks)) if masks else example


def _create_empty_corrector(frames: Sequence[HeldOutFrame], pose: CanonicalPose) -> Corrector:
    """Create a corrector without stages. Its input patches contain the anatomy, at about the scans' resolution."""
    labelled = [frame for frame in frames if frame.reference.indices.any()]
    spacings = np.array([frame.reference.grid.spacing for frame in labelled])
    point_sets = [np.argwhere(frame.complete_reference()) for frame in labelled]
    width = np.median((np.array([np.ptp(points, axis=0) for points in point_sets]) * spacings).max(axis=1))
    native_size, ideal_size = np.median(spacings[:, 1:].min(axis=1)), width / _ANATOMY_PIXELS[pose.is_slicewise]
    pixel_size = float(np.clip(ideal_size, _MIN_PIXEL_RATIO * native_size, _MAX_PIXEL_RATIO * native_size))
    if pose.is_slicewise:
        return Corrector(pose, (float(np.median(spacings.max(axis=1))), pixel_size, pixel_size))
    # A 3D input patch is longest along x, so the axes are sorted by the anatomy's extent.
    matrices = [pose.compute_index_matrix(frame.fused.transforms, frame.fused.grid) for frame in labelled]
    extents = [np.ptp(points @ np.linalg.inv(matrix).T, axis=0) for matrix, points in zip(matrices, point_sets)]
    order = np.argsort(np.median(extents, axis=0))
    native_sizes = np.median(1 / np.linalg.norm(matrices, axis=1), axis=0)[order]
    # Coarser voxels than the scans' would lose thin organs, such as a spinal cord.
    z, y, x = np.clip(ideal_size, _MIN_PIXEL_RATIO * native_sizes, native_sizes).tolist()
    return Corrector(replace(pose, axes=pose.axes[:, :, order]), (z, y, x))
