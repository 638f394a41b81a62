"""A replacement for ANTsPy's `joint_label_fusion`, with the same signature and return value."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.volume import Volume
from fusion_engine.dropin.arguments import parse_nonnegative, parse_radii
from fusion_engine.dropin.environment import configure_runtime
from fusion_engine.fusion.joint.weights import Weighting
from fusion_engine.io.adapters import convert_to_source_type, convert_to_volume
from fusion_engine.io.atomic import check_writable
from fusion_engine.io.writing import write_image
from fusion_engine.multiatlas.ants_fusion import AntsFusion, AntsInputs
from fusion_engine.multiatlas.ants_region import Region, VolumeLoader

_MAX_FLOAT32_LABEL = 2**24  # ANTsPy returns float32 labels, which would round larger values
# The modules that bind the name. `local_joint_label_fusion` looks it up in the last one.
_ANTS_MODULES = ("ants", "ants.segmentation", "ants.segmentation.joint_label_fusion")


def joint_label_fusion(
    target_image: Any,
    target_image_mask: Any,
    atlas_list: Sequence[Any],
    beta: float = 4,
    rad: int | Sequence[int] = 2,
    label_list: Sequence[Any] | None = None,
    rho: float = 0.01,
    usecor: bool = False,
    r_search: int | Sequence[int] = 3,
    nonnegative: bool = False,
    no_zeroes: bool = False,
    max_lab_plus_one: bool = False,
    output_prefix: str | None = None,
    verbose: bool = False,
) -> Any:
    """Fuse warped atlases inside a mask, as `ants.joint_label_fusion` does.

    Images may be ANTsPy, SimpleITK or nibabel images, NumPy arrays or paths. No input is modified.

    Parameters
    ----------
    target_image : image
        The image to segment.
    target_image_mask : image or None
        Voxels whose value, truncated to an integer, is not 0 are fused. None fuses all voxels.
    atlas_list : sequence of images
        Two or more atlas images on the target's grid.
    beta : float, default 4
        The exponent of the pairwise patch errors.
    rad : int or sequence of int, default 2
        The patch radius in voxels: one value, or one per axis with x first.
    label_list : sequence of images, optional
        One label map per atlas. If it is None or contains None, only intensities are fused.
    rho : float, default 0.01
        The ridge added to the diagonal of the error matrix.
    usecor : bool, default False
        Match patches by correlation instead of mean squared difference.
    r_search : int or sequence of int, default 3
        The search radius in voxels, given like `rad`.
    nonnegative : bool, default False
        Solve for non-negative weights instead of clipping negative ones.
    no_zeroes : bool, default False
        Remove from the mask every voxel at which some atlas has label 0.
    max_lab_plus_one : bool, default False
        Assign the background where its probability is at least that of all labels together. Otherwise the
        background is never assigned inside the mask.
    output_prefix : str, optional
        Also write each label's probability map, as `<prefix>prob01.nii.gz` and so on.
    verbose : bool, default False
        Log progress to standard error.

    Returns
    -------
    dict or image
        Without labels, the fused intensity image. With labels, a dict of `segmentation`, `intensity`,
        `probabilityimages` and the matching `segmentation_numbers`. The two lists omit label 0 and are sorted
        by file name (1, 100, 20). `max_lab_plus_one` adds `segmentation_raw` and `background_prob`.
        Images have the type of `target_image`; for a path they are SimpleITK images.

    Raises
    ------
    UsageError
        If there are fewer than two atlases, the numbers of images and label maps differ, or a parameter is invalid.
    InputError
        If an image cannot be read or is not on the target's grid, or a label is negative.
    OutputError
        If the directory of `output_prefix` cannot be written.

    References
    ----------
    Wang, H., Suh, J., Das, S., Pluta, J., Craige, C., Yushkevich, P. (2013). Multi-atlas segmentation with
    joint label fusion. IEEE Transactions on Pattern Analysis and Machine Intelligence 35(3), 611-623.

    Examples
    --------
    Fuse three shifted copies of an image of two concentric discs:

    >>> import ants
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> radius = np.hypot(*(np.indices((40, 40)) - 20))
    >>> labels = (radius < 12).astype("float32") + (radius < 6)
    >>> image = 100 * labels + np.random.default_rng(0).normal(0, 5, labels.shape).astype("float32")
    >>> shifts = [-2, 1, 2]
    >>> result = fe.joint_label_fusion(
    ...     ants.from_numpy(image),
    ...     ants.from_numpy((labels > 0).astype("float32")),
    ...     [ants.from_numpy(np.roll(image, shift, 0)) for shift in shifts],
    ...     label_list=[ants.from_numpy(np.roll(labels, shift, 0)) for shift in shifts],
    ... )
    >>> result["segmentation_numbers"]
    [1, 2]
    >>> np.array_equal(result["segmentation"].numpy(), labels)
    True
    """
    if label_list is None or any(labels is None for labels in label_list):
        label_list = []
    inputs = AntsInputs(
        target=[_make_loader(target_image, "target_image")],
        atlases=[[_make_loader(image, f"atlas_list[{index}]")] for index, image in enumerate(atlas_list)],
        labels=[_make_loader(labels, f"label_list[{index}]") for index, labels in enumerate(label_list)],
        mask=None if target_image_mask is None else _make_loader(target_image_mask, "target_image_mask"),
        patch_radius=_convert_radii("rad", rad),
        search_radius=_convert_radii("r_search", r_search),
        weighting=Weighting(
            parse_nonnegative("rho", rho), parse_nonnegative("beta", beta), not usecor, bool(nonnegative)
        ),
    )
    if output_prefix is not None and inputs.labels:
        check_writable(Path(f"{output_prefix}prob").parent)
    with configure_runtime(logging.INFO if verbose else None):
        fusion = AntsFusion(replace(inputs, mask=partial(_intersect_foregrounds, inputs)) if no_zeroes else inputs)
        to_output = partial(convert_to_source_type, target_image, like=fusion.reference)  # type: ignore[arg-type]
        intensity = to_output(fusion.fuse_intensities(0))
        if not inputs.labels:
            return intensity
        label_values = sorted(filter(None, fusion.label_values), key=_format_file_name)  # ANTsPy's order: 1, 100, 20
        posteriors = fusion.compute_posteriors([0, *label_values])
        background, argmax, probability_images = next(posteriors), _RunningArgmax(fusion.get_mask(), label_values), []
        for label_value, posterior in zip(label_values, posteriors):
            argmax.add_posterior(label_value, posterior)
            probability_images.append(to_output(posterior))
            if output_prefix is not None:
                write_image(f"{output_prefix}{_format_file_name(label_value)}", posterior, fusion.reference)
    predicted = argmax.get_labels(background if max_lab_plus_one else None)
    result = {
        "segmentation": to_output(predicted),
        "intensity": intensity,
        "probabilityimages": probability_images,
        "segmentation_numbers": label_values,
    }
    if not max_lab_plus_one:
        return result
    if output_prefix is not None:
        max_label = max(int(load().values.max()) for load in inputs.labels)
        write_image(f"{output_prefix}{_format_file_name(max_label + 1)}", background, fusion.reference)
    return result | {"segmentation_raw": to_output(predicted.copy()), "background_prob": to_output(background)}


def patch_ants() -> None:
    """Make ANTsPy use `joint_label_fusion`, in direct calls and inside `ants.local_joint_label_fusion`.

    Call it before any `from ants import joint_label_fusion`. It lasts until the process ends.

    Raises
    ------
    ImportError
        If ANTsPy is not installed.

    Examples
    --------
    >>> import ants
    >>> import fusion_engine as fe
    >>> fe.patch_ants()
    >>> ants.joint_label_fusion is fe.joint_label_fusion
    True
    """
    for module_name in _ANTS_MODULES:
        vars(import_module(module_name))["joint_label_fusion"] = joint_label_fusion


class _RunningArgmax:
    """The label with the largest posterior so far, at each voxel of a mask. Ties go to the label added first."""

    def __init__(self, mask: np.ndarray, label_values: Sequence[int]) -> None:
        self._shape, self._voxels = mask.shape, np.flatnonzero(mask)
        self._max = np.full(len(self._voxels), -1, np.float32)
        self._sum = np.zeros(len(self._voxels), np.float32)
        dtype = np.float32 if max(label_values, default=0) <= _MAX_FLOAT32_LABEL else np.uint32
        self._labels = np.zeros(len(self._voxels), dtype)

    def add_posterior(self, label_value: int, posterior: np.ndarray) -> None:
        probabilities = posterior.take(self._voxels)
        self._labels[probabilities > self._max] = label_value
        self._max = np.maximum(self._max, probabilities)
        self._sum += probabilities

    def get_labels(self, background: np.ndarray | None) -> np.ndarray:
        """Return the label map, with 0 where the posterior `background` is at least the sum of all others."""
        labels = np.zeros(self._shape, self._labels.dtype)
        is_foreground = True if background is None else self._sum > background.take(self._voxels)
        labels.put(self._voxels, self._labels * is_foreground)
        return labels


def _make_loader(image: Any, name: str) -> VolumeLoader:
    return partial(convert_to_volume, image, name=name, follows_itk=True)


def _convert_radii(name: str, value: Any) -> tuple[int, ...]:
    return parse_radii(name, "x".join(str(radius).removesuffix(".0") for radius in np.ravel(value).tolist()))


def _format_file_name(label_value: int) -> str:
    return f"prob{label_value:02d}.nii.gz"


def _intersect_foregrounds(inputs: AntsInputs) -> Volume:
    """Return the mask for `no_zeroes`: the voxels of `inputs.mask` at which no atlas has label 0."""
    region = Region(inputs.target[0]())
    intersection = np.ones(region.shape, bool)
    for load in (*inputs.labels, *filter(None, [inputs.mask])):
        intersection &= region.extract_mask(load())
    return replace(region.target, values=intersection[:, None], is_rgb=False)
