"""KernelBoost as a scikit-learn estimator, with all its options."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL.Image import Image as PillowImage
from sklearn.utils.validation import check_is_fitted

from fusion_engine.api.estimator_classifier import PixelClassifier
from fusion_engine.boosting.model.visualization import render_kernels
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.pixel_classification.model import PixelModel
from fusion_engine.pixel_classification.settings import TrainingSettings


@dataclass(eq=False, repr=False, kw_only=True)
class KernelBoost(PixelClassifier):
    """Segment images with learned filters and boosted trees.

    This is a `PixelClassifier`, with its methods, whose learner is always KernelBoost. It holds out no labels.

    The parameters are the options of ``fusion-engine train``. In-plane distances are in working pixels, which are
    `step` image pixels wide.

    Parameters
    ----------
    method : {"kb", "ikb", "autocontext", "expanded", "knotted"}
        A single classifier (KernelBoost or Improved KernelBoost), or one of three cascades.
    base : {"kb", "ikb"}
        The classifier in a cascade.
    pooling : bool
        In ikb, pool the kernel responses.
    clustering : bool
        In ikb, fit each kernel to one cluster of the positive samples.
    levels : int
        Maximum number of cascade levels, from 1 to 8.
    trees : int
        Trees per classifier.
    samples : int
        Pixels sampled per boosting round.
    reach : int
        Maximum distance from a pixel at which a tree reads a feature map, from 0 to 64.
    loss : {"logistic", "exponential"}
        The boosting loss.
    step : {1, 2, 4, 8} or None
        Side of a working pixel, in image pixels. None chooses it from the data.
    normalise : bool
        Scale each image by its own intensity statistics, instead of those of the training set.
    augment : bool
        Train with random rotation, mirroring, zoom, sharpening, gain and offset.
    features : bool
        Add ilastik-style feature channels.
    scales : int
        Number of kernel scales, from 1 to 4; their taps are 1, 2, 4 and 8 working pixels apart.
    neighbours : sequence of int or None
        Distances of the slices that every level reads; empty for none. None chooses them from the data.
    fake_3d : int or None
        Distance of the slices that the final forest reads; 0 for none. None chooses it from the data.
    z_cut : bool
        Let successive levels work in the XY, XZ and YZ planes, for nearly isotropic stacks.
    superpixel_pooling : bool
        Pool feature maps over SLIC superpixels.
    superpixel_features : bool
        Also use differences between those pooled maps. Implies `superpixel_pooling`.
    forest : bool
        End a cascade with a random forest.
    normalise_scores : bool
        Pass the hyperbolic tangent of the scores between levels, instead of the raw scores.
    split : {"sign", "half"}
        Branch an expanded or knotted cascade by the sign of the score, or at its median.
    unlabelled : float or None
        For scribbles, the label value of the pixels that have no label.
    axes : str or None
        The axes of an image array, such as "YXC" for colour or "TYX" for a time-lapse.
    channels : sequence of str or int, or None
        The channels to use, by name or by number counting from 1. None trains on all of them, and predicts from
        those that have the training channels' names.
    resample : bool
        Resample images whose calibrated pixel size differs from that of the training images.
    threads : int or None
        Number of threads. None uses the available cores. It does not affect results.
    random_state : int, numpy.random.RandomState or None
        The seed. The same integer gives the same model.

    Attributes
    ----------
    classes_ : numpy.ndarray
        The label values, in ascending order.
    settings_ : BoostSettings
        The training settings, including those chosen from the data.
    model_ : PixelModel
        The trained cascade and its metadata. Its structure is internal.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> labels = np.zeros((48, 48), np.uint8)
    >>> labels[12:36, 12:36] = 1
    >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
    >>> model = fe.KernelBoost(method="kb", trees=20, augment=False).fit(image, labels)
    >>> model.classes_.tolist()
    [0, 1]
    >>> model.score(image, labels) > 0.9
    True
    """

    method: str = BoostSettings.method
    base: str = BoostSettings.base
    pooling: bool = BoostSettings.pooling
    clustering: bool = BoostSettings.clustering
    levels: int = BoostSettings.levels
    trees: int = BoostSettings.trees
    samples: int = BoostSettings.samples
    reach: int = BoostSettings.reach
    loss: str = BoostSettings.loss
    step: int | None = BoostSettings.step
    normalise: bool = BoostSettings.normalise
    augment: bool = BoostSettings.augment
    features: bool = BoostSettings.features
    scales: int = BoostSettings.scales
    neighbours: Sequence[int] | None = BoostSettings.neighbours
    fake_3d: int | None = BoostSettings.fake_3d
    z_cut: bool = BoostSettings.z_cut
    superpixel_pooling: bool = BoostSettings.superpixel_pooling
    superpixel_features: bool = BoostSettings.superpixel_features
    forest: bool = BoostSettings.forest
    normalise_scores: bool = BoostSettings.normalise_scores
    split: str = BoostSettings.split
    unlabelled: float | None = None
    axes: str | None = None
    channels: Sequence[str | int] | None = None
    resample: bool = True
    threads: int | None = None
    random_state: int | np.random.RandomState | None = BoostSettings.seed

    def kernel_picture(self) -> PillowImage:
        """Render the learned kernels.

        Returns
        -------
        PIL.Image.Image
            Rows of kernels for up to 24 classifiers, with positive weights in red and negative weights in blue.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.KernelBoost(method="kb", trees=20, augment=False).fit(image, labels)
        >>> model.kernel_picture().save("kernels.png")
        """
        check_is_fitted(self)
        return render_kernels(self.model_.cascade)

    @staticmethod
    def _get_stored_parameters(model: PixelModel) -> dict[str, Any]:
        parameters = asdict(model.cascade.settings)
        return {"random_state": parameters.pop("seed"), **parameters}

    def _create_settings(self, seed: Any) -> TrainingSettings:
        return TrainingSettings.from_boost_settings(BoostSettings(**self._get_training_parameters(), seed=seed))
