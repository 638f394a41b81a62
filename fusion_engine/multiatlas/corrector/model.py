"""Apply a trained corrector. Dense probabilities in this module are (label, z, y, x) arrays."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.model.model import Model
from fusion_engine.boosting.prediction import passes as boosting_prediction
from fusion_engine.core.geometry import Grid, Spacing
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.imaging.intensity import estimate_robust_range
from fusion_engine.imaging.masks import compute_valid_mask
from fusion_engine.multiatlas.corrector.candidates import Candidates, find_candidates
from fusion_engine.multiatlas.corrector.canonical_pose import CanonicalPose, Transforms
from fusion_engine.multiatlas.corrector.reranker import Reranker
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame
from fusion_engine.network import prediction as network_prediction
from fusion_engine.network.patches import NetworkExample
from fusion_engine.network.unet import UNet

# Stored correctors were trained with these values.
_MIN_COMPONENT_FRACTION = 0.3  # of a label's largest connected component; smaller ones are islands
_CONFIDENT_PROBABILITY = 0.95  # KernelBoost skips voxels this confident; higher corrects more voxels, more slowly
_CONTEXT_MARGIN = 3  # pixels around the foreground that also set the intensity range
_INTENSITY_LIMITS = -0.2, 2  # bound the outliers once the intensity range is scaled to 0…1
_IN_PLANE = np.ones((1, 3, 3), bool)


@dataclass(frozen=True, eq=False)
class FusedFrame:
    """The corrector's input: one frame after fusion, cropped to a bounding box, in the canonical orientation."""

    images: np.ndarray  # (modality, z, y, x)
    mask: np.ndarray | None
    probabilities: Probabilities
    label_count: int
    grid: Grid
    transforms: Transforms
    valid: np.ndarray | None = None  # False where some modality has no intensity

    @classmethod
    def from_fusion(
        cls, registered: RegisteredFrame, probabilities: Probabilities, alignment: InitialAlignment
    ) -> Self:
        problem, order = registered.problem, find_canonical_reordering(registered.target.grid)
        valid = compute_valid_mask(replace(registered.target, mask=None))
        valid = None if valid is None else order.reorder_view(valid)[registered.warped.box].copy()
        transforms = alignment.transforms
        return cls(problem.target, problem.mask, probabilities, problem.n_labels, order.grid, transforms, valid)

    def find_candidates(self) -> Candidates:
        return find_candidates(self.images, self.probabilities, self.grid.spacing, self.mask)


@dataclass(frozen=True, eq=False)
class Corrector:
    """Up to three stages, each applied to the output of the previous one: U-Nets, KernelBoost, island removal.

    A library keeps only the stages that improve the cross-validated Dice.
    """

    pose: CanonicalPose
    spacing: Spacing = (1.0, 1.0, 1.0)  # of the networks' input patches, in canonical millimetres
    networks: tuple[UNet, ...] = ()
    network_weight: float = 0.0  # of the networks' mean prediction; the fusion has the remainder
    booster: Model | None = None
    single_component_labels: tuple[int, ...] = ()  # the label indices whose islands are removed
    reranker: Reranker | None = None  # replaces all other stages where dense probabilities would be too large
    # Per atlas: the index of the network that was not trained on its subject. Library formats 2 and 3 do not store it.
    atlas_folds: tuple[int, ...] = ()
    opposite_indices: tuple[int, ...] = ()  # per label, if the networks also predict the mirror image
    neighbor_weight: float = 0.0  # of each adjacent slice in the networks' prediction

    def build_example(self, frame: FusedFrame) -> NetworkExample:
        """Build the input of all stages: normalized images, dense probabilities and the canonical sampling matrix."""
        matrix = self.pose.compute_index_matrix(frame.transforms, frame.grid) * self.spacing
        prior = np.stack([frame.probabilities.to_label_probability(label) for label in range(frame.label_count)])
        foreground = ndimage.binary_dilation(prior[0] < 0.5, _IN_PLANE, _CONTEXT_MARGIN)
        if frame.valid is not None:
            foreground = foreground & frame.valid if foreground[frame.valid].any() else frame.valid
        normalized = []
        for image in frame.images:
            low, high = estimate_robust_range(image[foreground] if foreground.any() else image)
            normalized.append(np.clip((image - low) / (high - low), *_INTENSITY_LIMITS))
        return NetworkExample(np.stack(normalized), prior, matrix, self.pose.is_slicewise, mask=frame.mask)

    def select_network(self, fold: int) -> Self:
        """Return the corrector with only the network that was not trained on `fold`."""
        return replace(self, networks=self.networks[fold : fold + 1])

    def apply_networks(self, example: NetworkExample) -> np.ndarray:
        """Return the networks' mean probabilities for `example` and, with `opposite_indices`, its mirror image."""
        predicted = network_prediction.predict_probabilities(self.networks, example)
        if not self.opposite_indices:
            return predicted
        mirrored = example.mirror(self.pose.lateral_axis, opposite := np.array(self.opposite_indices))
        return (predicted + network_prediction.predict_probabilities(self.networks, mirrored)[opposite]) / 2

    def correct_frame(self, frame: FusedFrame) -> Probabilities:
        if self.reranker:
            return self.reranker.correct_probabilities(frame.probabilities, frame.find_candidates())
        example = self.build_example(frame)
        probabilities = example.prior
        if self.networks:
            predicted = smooth_across_slices(example, self.apply_networks(example), self.neighbor_weight)
            probabilities = blend_with_prior(example, predicted, self.network_weight)
        if self.booster:
            probabilities = apply_booster(self.booster, example, probabilities)
        return Probabilities.from_dense(remove_small_components(self.single_component_labels, probabilities))


def smooth_across_slices(example: NetworkExample, predicted: np.ndarray, neighbor_weight: float) -> np.ndarray:
    """Average each slice of `predicted` with both adjacent ones, since 2D networks err in each slice separately."""
    if not neighbor_weight:
        return predicted
    weights = neighbor_weight, 1 - 2 * neighbor_weight, neighbor_weight
    return ndimage.convolve1d(predicted, weights, 1 + np.abs(example.axes[:, 0]).argmax(), mode="nearest")


def blend_with_prior(example: NetworkExample, predicted: np.ndarray, weight: float) -> np.ndarray:
    """Average `predicted`, with `weight`, and the fusion's probabilities. Only voxels inside the mask change."""
    return example.apply_mask((1 - weight) * example.prior + weight * predicted)


def build_boosting_example(example: NetworkExample, probabilities: np.ndarray) -> Example:
    """Build KernelBoost's input, restricted to the low-confidence voxels and their in-plane neighbours."""
    uncertain = ndimage.binary_dilation(probabilities.max(axis=0) < _CONFIDENT_PROBABILITY, _IN_PLANE)
    if example.mask is not None:
        uncertain &= example.mask
    return Example(example.images, example.labels, uncertain, probabilities)


def apply_booster(booster: Model, example: NetworkExample, probabilities: np.ndarray) -> np.ndarray:
    """Average `probabilities` with KernelBoost's correction of them."""
    corrected = boosting_prediction.predict_example(
        booster, build_boosting_example(example, probabilities)
    ).probabilities
    assert corrected is not None
    return (probabilities + corrected) / 2


def find_small_components(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of the 26-connected components of `mask` that are much smaller than the largest."""
    components, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = np.bincount(components[mask], minlength=1)
    return mask & (sizes < _MIN_COMPONENT_FRACTION * sizes.max())[components]


def remove_small_components(label_indices: tuple[int, ...], probabilities: np.ndarray) -> np.ndarray:
    """Move the probability of small connected components of `label_indices` to label 0."""
    predicted, probabilities = probabilities.argmax(axis=0), probabilities.copy()
    for label in label_indices:
        islands = find_small_components(predicted == label)
        probabilities[0][islands] += probabilities[label][islands]
        probabilities[label][islands] = 0
    return probabilities
