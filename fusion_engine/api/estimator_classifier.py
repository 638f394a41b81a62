"""The pixel classifier as a scikit-learn estimator, whose samples are images."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from fusion_engine.api.estimator_inputs import Sample, is_dask_array, list_samples, match_container
from fusion_engine.boosting.prediction.slab import Slab, concatenate_slabs
from fusion_engine.core.images import Image
from fusion_engine.io.adapters import convert_to_source_type
from fusion_engine.io.stacks import Stack
from fusion_engine.jobs.object_outputs import open_stack_separator
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.model_file import load_model, save_model
from fusion_engine.pixel_classification.prediction import StackPrediction
from fusion_engine.pixel_classification.scoring import compute_mean_jaccard
from fusion_engine.pixel_classification.settings import UNET, TrainingSettings
from fusion_engine.pixel_classification.unet.model import NetworkModel
from fusion_engine.runtime.errors import UsageError
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import use_thread_budget

log = logging.getLogger(__name__)

_NON_SETTINGS = ("unlabelled", "axes", "channels", "resample", "threads", "random_state")


class PixelClassifier(BaseEstimator):
    """Segment images from a few labelled examples or scribbles, as ``fusion-engine train`` does.

    This is a scikit-learn estimator whose samples are whole images. Its methods take one image or a list of
    images: paths, arrays, or SimpleITK, nibabel or ANTsPy images. An array is (y, x) or a stack (z, y, x), unless
    `axes` says otherwise. An array with one more leading axis than `axes` (by default, four axes) is a list.
    For a Dask array, `predict` and `predict_proba` return a Dask array, and compute nothing.

    A parameter that is None is chosen from the training data, mostly by validation on held-out labels.

    Parameters
    ----------
    method : {"unet", "kb", "ikb", "autocontext", "expanded", "knotted"} or None
        The network, or a form of KernelBoost. `KernelBoost` has the further options of that learner.
    preset : {"fast", "default", "accurate"}
        The training effort.
    instances : bool
        The labels hold one id per object. All objects become label 1, and the model learns to separate them.
    step : {1, 2, 4, 8} or None
        Side of a working pixel, in image pixels.
    neighbours : sequence of int or None
        Distances of the neighbouring slices to read; empty for none.
    normalise : bool or None
        Scale each image by its own intensity statistics, instead of those of the training set.
    augment : bool or None
        Train with random rotation, mirroring, zoom, gain and offset.
    slicewise : bool or None
        Give the network 2D convolutions instead of 3D ones.
    training_steps : int or None
        The network's training steps, instead of those of `preset`.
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
    settings_ : NetworkSettings or BoostSettings
        The settings of the learner, including those chosen from the data.
    validation_scores_ : dict of int to float
        The Jaccard index (IoU) of each label on held-out training labels. Empty if none were held out. With
        `instances`, 1 stands for the objects' interiors and 2 for their boundaries.
    model_ : PixelModel
        The trained learner and its metadata. Its structure is internal.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> labels = np.zeros((48, 48), np.uint8)
    >>> labels[12:36, 12:36] = 1
    >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
    >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
    >>> model.classes_.tolist()
    [0, 1]
    >>> model.score(image, labels) > 0.9
    True
    """

    def __init__(
        self,
        *,
        method: str | None = None,
        preset: str = "default",
        instances: bool = False,
        step: int | None = None,
        neighbours: Sequence[int] | None = None,
        normalise: bool | None = None,
        augment: bool | None = None,
        slicewise: bool | None = None,
        training_steps: int | None = None,
        unlabelled: float | None = None,
        axes: str | None = None,
        channels: Sequence[str | int] | None = None,
        resample: bool = True,
        threads: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.method = method
        self.preset = preset
        self.instances = instances
        self.step = step
        self.neighbours = neighbours
        self.normalise = normalise
        self.augment = augment
        self.slicewise = slicewise
        self.training_steps = training_steps
        self.unlabelled = unlabelled
        self.axes = axes
        self.channels = channels
        self.resample = resample
        self.threads = threads
        self.random_state = random_state

    # With scikit-learn's metadata routing, these arguments reach the methods without a `set_*_request` call.
    __metadata_request__fit: ClassVar = {"masks": True, "annotated_labels": True}
    __metadata_request__score: ClassVar = {"masks": True, "annotated_labels": True}

    def fit(self, X: Any, y: Any, masks: Any = None, annotated_labels: Any = None) -> Self:
        """Train on labelled images or scribbles.

        Parameters
        ----------
        X : image or list of images
            Paths, arrays, or SimpleITK, nibabel or ANTsPy images; see `PixelClassifier` for the axes of arrays.
        y : image or list of images
            The integer label map of each image, without a channel axis.
        masks : image or list of images, optional
            One mask per image. Outside it the labels are unknown, and the intensities are context only.
        annotated_labels : list, optional
            For each image, the label values or names that it annotates, or None for all. Its 0 is no example of
            background for the other labels.

        Returns
        -------
        PixelClassifier
            This estimator, fitted.

        Raises
        ------
        InputError
            If the images, label maps and masks do not match, the labels have fewer than two classes, or they are
            evidently scribbles and `unlabelled` is None.
        UsageError
            If a parameter is invalid, or cross-validation passes `masks` or `annotated_labels` without scikit-learn's
            metadata routing, which `score` needs to receive them.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
        >>> model.settings_.step
        1
        """
        from fusion_engine.pixel_classification.training import train_from_scans  # prediction must not import Numba

        if masks is not None or annotated_labels is not None:
            _check_metadata_routing()
        seed: Any = self.random_state
        settings = self._create_settings(
            seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        )
        samples, options = list_samples(X, self.axes, y, masks, annotated_labels), self._get_input_options()
        with use_thread_budget(self.threads), deduplicate_logs():
            scans = [scan for sample in samples for scan in sample.iter_scans(self.unlabelled)]
            return self._set_model(train_from_scans(scans, settings, options, self.unlabelled is not None))

    @deduplicate_logs()
    def predict(self, X: Any, masks: Any = None) -> Any:
        """Predict the label map of each image.

        An image that lies outside the training distribution causes a warning in the log.

        Parameters
        ----------
        X : image or list of images
            Paths, arrays, or SimpleITK, nibabel or ANTsPy images; see `PixelClassifier` for the axes of arrays.
        masks : image or list of images, optional
            One mask per image. Labels outside it are 0.

        Returns
        -------
        image or list of images
            Values from `classes_` on each image's grid, as the same type of object as the input.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
        >>> predicted = model.predict(image)
        >>> predicted.shape, int(predicted[24, 24])
        ((48, 48), 1)
        """
        return self._predict_each(X, masks, probabilities=False)

    @deduplicate_logs()
    def predict_proba(self, X: Any, masks: Any = None) -> Any:
        """Predict the class probabilities of each image.

        Parameters
        ----------
        X : image or list of images
            Paths, arrays, or SimpleITK, nibabel or ANTsPy images; see `PixelClassifier` for the axes of arrays.
        masks : image or list of images, optional
            One mask per image. Outside it, label 0 (if a class) has probability 1 and the others have 0.

        Returns
        -------
        numpy.ndarray or list of numpy.ndarray
            A float32 (y, x, class) or (z, y, x, class) array per image, in the order of `classes_`. A time-lapse has
            time as its first axis.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
        >>> model.predict_proba(image).shape
        (48, 48, 2)
        """
        return self._predict_each(X, masks, probabilities=True)

    @deduplicate_logs()
    def predict_instances(self, X: Any, masks: Any = None) -> Any:
        """Predict one id per object. Touching objects are separated best by a model with `instances` set.

        Parameters
        ----------
        X : image or list of images
            Paths, arrays, or SimpleITK, nibabel or ANTsPy images. A Dask array is computed first.
        masks : image or list of images, optional
            One mask per image. Ids outside it are 0.

        Returns
        -------
        image or list of images
            Ids from 1, with 0 for the background, as the same type of object as the input.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> ids = np.zeros((48, 48), np.uint8)
        >>> ids[4:20, 4:20], ids[28:44, 28:44] = 1, 2
        >>> image = (ids > 0) + np.random.default_rng(0).normal(0, 0.1, ids.shape)
        >>> model = fe.PixelClassifier(instances=True, training_steps=40).fit(image, ids)
        >>> int(model.predict_instances(image).max())
        2
        """
        results = []
        for sample in list_samples(X, self.axes, masks=masks):
            prediction, slab = self._run_prediction(sample, probabilities=False)
            with use_thread_budget(self.threads), open_stack_separator(self.model_, prediction) as parts:
                parts.append_slab(slab)
                parts.separate_objects()
                ids = np.stack(list(map(parts.read_ids, range(len(slab.label_indices)))))
            results.append(_convert_labels(sample, prediction.stack, ids))
        return match_container(X, self.axes, results)

    @deduplicate_logs()
    def score(self, X: Any, y: Any, masks: Any = None, annotated_labels: Any = None) -> float:
        """Compute the mean Jaccard index (VOC score) of the predictions.

        Parameters
        ----------
        X : image or list of images
            Paths, arrays, or SimpleITK, nibabel or ANTsPy images; see `PixelClassifier` for the axes of arrays.
        y : image or list of images
            The integer label map of each image, without a channel axis.
        masks : image or list of images, optional
            One mask per image. The pixels outside it are not scored.
        annotated_labels : list, optional
            For each image, the label values or names that it annotates, or None for all. The other labels are not
            scored.

        Returns
        -------
        float
            The mean over images of the mean Jaccard index of the nonzero labels in the truth or the prediction.
            An image with no such label scores 1.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
        >>> model.score(image, labels) > 0.9
        True
        """
        means = []
        for sample in list_samples(X, self.axes, y, masks, annotated_labels):
            scans = list(sample.iter_scans(self.unlabelled))
            _, result = self._predict_classes(sample, probabilities=False)
            means.append(compute_mean_jaccard(self.model_, scans, result))
        return float(np.mean(means))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model file that `load` and ``fusion-engine predict`` read.

        Parameters
        ----------
        path : str or os.PathLike
            The exact path to write. An existing file is replaced.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
        >>> model.save("cells.model")
        """
        check_is_fitted(self)
        save_model(Path(path), self.model_)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "PixelClassifier":
        """Read a model file that `save` or ``fusion-engine train`` wrote.

        Parameters
        ----------
        path : str or os.PathLike
            The model file.

        Returns
        -------
        PixelClassifier
            A fitted estimator. It has the `axes` of training, and reads the training channels. `unlabelled`,
            `channels`, `resample` and `threads` take their defaults. For a network, `KernelBoost.load` also returns
            a `PixelClassifier`.

        Raises
        ------
        InputError
            If the file is missing, is corrupt or has an unsupported format version.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = np.zeros((48, 48), np.uint8)
        >>> labels[12:36, 12:36] = 1
        >>> image = labels + np.random.default_rng(0).normal(0, 0.1, labels.shape)
        >>> model = fe.PixelClassifier(training_steps=40).fit(image, labels)
        >>> model.save("cells.model")
        >>> fe.PixelClassifier.load("cells.model").classes_.tolist()
        [0, 1]
        """
        model = load_model(Path(path))
        estimator = PixelClassifier if isinstance(model.learner, NetworkModel) else cls
        return estimator(axes=model.axes, **estimator._get_stored_parameters(model))._set_model(model)

    @staticmethod
    def _get_stored_parameters(model: PixelModel) -> dict[str, Any]:
        """Return the parameters with which `fit` trains the same kind of learner as that of `model`."""
        stored = {"method": UNET, "instances": model.objects.has_boundaries} | asdict(model.learner.settings)
        names = "method", "instances", "step", "neighbours", "normalise", "augment", "slicewise"
        return {name: stored[name] for name in names if name in stored}

    def _create_settings(self, seed: Any) -> TrainingSettings:
        return TrainingSettings(**self._get_training_parameters(), seed=seed)

    def _get_training_parameters(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_params().items() if name not in _NON_SETTINGS}

    def _set_model(self, model: PixelModel) -> Self:
        self.model_, self.classes_, self.settings_ = model, model.classes, model.learner.settings
        self.validation_scores_ = dict(model.validation_scores)
        return self

    def _get_input_options(self) -> InputOptions:
        return InputOptions.parse(self.axes, self.channels, self.resample)

    def _predict_each(self, images: Any, masks: Any, probabilities: bool) -> Any:
        check_is_fitted(self)
        results = [
            self._predict_image(sample, probabilities) for sample in list_samples(images, self.axes, masks=masks)
        ]
        return match_container(images, self.axes, results)

    def _predict_image(self, sample: Sample, probabilities: bool) -> Any:
        if is_dask_array(sample.image):
            from fusion_engine.api.estimator_dask import predict_lazily

            return predict_lazily(self.model_, sample, self._get_input_options(), probabilities, self.threads)
        stack, result = self._predict_classes(sample, probabilities)
        if result.probabilities is None:
            return _convert_labels(sample, stack, result.to_values(self.classes_))
        leading = [size for size in (len(stack.metadata.values), stack.metadata.grid.shape[0]) if size > 1]
        return np.moveaxis(result.probabilities, 0, -1).reshape(*leading, *result.label_indices.shape[1:], -1)

    def _predict_classes(self, sample: Sample, probabilities: bool) -> tuple[Stack, Slab]:
        """Return the sample's stack, and the slices of all its frames as indices into `classes_`."""
        prediction, slab = self._run_prediction(sample, probabilities)
        return prediction.stack, self.model_.objects.merge_boundaries(slab, self.model_.values)

    def _run_prediction(self, sample: Sample, probabilities: bool) -> tuple[StackPrediction, Slab]:
        check_is_fitted(self)
        stack = sample.load_stack(expects_channels=self.model_.learner.channel_count > 1)
        with use_thread_budget(self.threads):
            prediction = StackPrediction(self.model_, stack, self._get_input_options())
            result = concatenate_slabs(list(prediction.iter_slabs(probabilities)))
        stack.warn_of_nonfinite_voxels()
        if prediction.distribution_shift:
            log.warning("%s is %s", stack.name, prediction.distribution_shift)
        return prediction, result


def _convert_labels(sample: Sample, stack: Stack, labels: np.ndarray) -> Any:
    """Convert `labels` to the type of the sample's image."""
    like = Image(stack.metadata.values[0, 0], stack.metadata.grid, stack.name, header=stack.header)
    return convert_to_source_type(sample.image, labels, like)


def _check_metadata_routing() -> None:
    """Raise UsageError in scikit-learn's cross-validation if it passes `fit` arguments that `score` will not get.

    Nothing but the call stack tells an estimator that it is being cross-validated.
    """
    is_scored = any(frame.f_code.co_name == "_fit_and_score" for frame, _ in traceback.walk_stack(None))
    if is_scored and not get_config()["enable_metadata_routing"]:
        raise UsageError(
            "scikit-learn passes masks and annotated_labels to fit but not to score, so unlabelled pixels would be "
            "scored; first call sklearn.set_config(enable_metadata_routing=True)"
        )
