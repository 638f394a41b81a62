"""`fe.fuse`: label fusion without registration."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusion_engine.api.arguments import (
    collect_options,
    list_atlas_entries,
    list_input_files,
    list_modalities,
    list_optional_entries,
    load_legend,
    load_mask,
    resample_to_first,
)
from fusion_engine.api.geometry import ArrayGeometry
from fusion_engine.api.result import Result
from fusion_engine.api.scans import attach_labels
from fusion_engine.core.images import Image, Scan
from fusion_engine.fusion.registry import METHODS
from fusion_engine.imaging.conversion import to_image
from fusion_engine.io.atlases import validate_atlases
from fusion_engine.io.names import AnyPath
from fusion_engine.multiatlas.fuse import fuse_scans
from fusion_engine.multiatlas.result import TargetResult
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.runtime.errors import UsageError
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import map_parallel, use_thread_budget


def fuse(
    target: Any,
    atlas_images: Iterable[Any] | None,
    atlas_labels: Iterable[Any],
    method: str | None = None,
    *,
    spacing: Sequence[float] | None = None,
    direction: Any = None,
    origin: Sequence[float] | None = None,
    mask: Any = None,
    atlas_masks: Iterable[Any] | None = None,
    annotated_labels: Iterable[Any] | None = None,
    label_names: AnyPath | Mapping[int, str] | None = None,
    match_intensities: bool = True,
    settings: AnyPath | None = None,
    threads: int | None = None,
    **options: Any,
) -> Result:
    """Fuse the labels of atlases that are already on the target's grid.

    An image is a path, a NumPy array in (z, y, x) or (y, x) order, or a SimpleITK, nibabel or ANTsPy image.
    A list of images holds one subject's modalities. No input is modified.

    Parameters
    ----------
    target : image or list of images
        The image to segment. The result is on the grid of its first modality.
    atlas_images : iterable or None
        One image, or one list of modalities, per atlas. May be None for `mv` and `staple`, which use no intensities.
    atlas_labels : iterable of images
        One label map per atlas, in the order of `atlas_images`. Named segments of `.seg.nrrd` files are matched by
        name, and take their values from the first atlas that has them.
    method : {"mv", "staple", "pb", "pbaf", "svmaf", "jlf", "jlf-af"}, optional
        The fusion method. Default: `jlf`, joint label fusion.
    spacing : sequence of float, optional
        The voxel size of NumPy arrays in millimetres, in the order of their axes. Default: 1 mm.
    direction, origin : sequence of float, optional
        The orientation and position of NumPy arrays, as SimpleITK's `GetDirection()` and `GetOrigin()` return
        them: in LPS millimetres, with x first. Default: the identity, and 0.
    mask : image, optional
        Voxels where it is 0 are assigned the background.
    atlas_masks : iterable, optional
        One image per atlas, which is 0 where the atlas's labels are unknown, or None for a fully labelled atlas.
    annotated_labels : iterable, optional
        One list per atlas of the label values or segment names that it annotates, or None if it annotates all.
        An atlas votes neither for nor against the other labels.
    label_names : path or dict, optional
        A file of names and colours, as for `--label-names`, or the names by label value.
    match_intensities : bool, default True
        Match each atlas's histogram to the target's before patches are compared.
    settings : path, optional
        A TOML settings file. `method` and `options` override it.
    threads : int, optional
        The number of threads. Default: the cores that the process may use.
    **options
        Any setting by name, such as `patch="7x7x1"`. A size is a string with x first (`"7x7x1"`) or a
        tuple in array order (`(1, 7, 7)`).

    Returns
    -------
    Result
        The labels and probabilities. Its `status` is always `"ok"`, and its `predicted_dice` is None.

    Raises
    ------
    UsageError
        If a setting is unknown or invalid, or a per-atlas argument does not have one entry per label map.
    InputError
        If an image cannot be read, or an atlas does not have the target's grid and modalities.

    References
    ----------
    Bai, W., Shi, W., Ledig, C., Rueckert, D. (2014). Multi-atlas segmentation with augmented features for
    cardiac MR images. Medical Image Analysis. doi:10.1016/j.media.2014.09.005

    Wang, H., Suh, J., Das, S., Pluta, J., Craige, C., Yushkevich, P. (2013). Multi-atlas segmentation with
    joint label fusion. IEEE Transactions on Pattern Analysis and Machine Intelligence 35(3), 611-623.

    Examples
    --------
    Three shifted copies of a disc recover its labels:

    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> labels = (np.hypot(*(np.indices((40, 40)) - 20)) < 10).astype(np.uint8)
    >>> image = 100.0 * labels + np.random.default_rng(0).normal(0, 5, labels.shape)
    >>> atlas_images = [np.roll(image, shift, 0) for shift in (-1, 1, 2)]
    >>> atlas_labels = [np.roll(labels, shift, 0) for shift in (-1, 1, 2)]
    >>> result = fe.fuse(image, atlas_images, atlas_labels, "jlf", patch="5x5")
    >>> np.array_equal(result.labels, labels)
    True
    """
    resolved = SegmentSettings().apply_options(**collect_options(settings, method=method, **options))
    uses_intensities = METHODS[resolved.fusion.method].uses_intensities
    label_maps = list_atlas_entries(atlas_labels, "atlas_labels")
    needs_images = atlas_images is not None or uses_intensities
    sources = list_atlas_entries(atlas_images, "atlas_images") if needs_images else label_maps
    if len(sources) != len(label_maps):
        raise UsageError(f"{len(sources)} atlas images, but {len(label_maps)} label maps")
    masks = list_optional_entries(atlas_masks, "atlas_masks", len(label_maps))
    annotations = list_optional_entries(annotated_labels, "annotated_labels", len(label_maps))
    geometry, legend = ArrayGeometry(spacing, direction, origin), load_legend(label_names)
    with deduplicate_logs(), use_thread_budget(threads):
        images = _load_modalities(target, geometry, "the target")
        scan = Scan("target", images, mask=load_mask(mask, images[0]))

        def load_atlas(index: int) -> Scan:
            channels = images  # a method that uses no intensities needs only the grid
            if uses_intensities or (needs_images and masks[index] is not None):  # to recognise a stripped organ's mask
                channels = _load_modalities(sources[index], geometry, f"atlas_images[{index}]")
            atlas = Scan(str(index), channels, mask=load_mask(masks[index], channels[0], f"atlas_masks[{index}]"))
            return attach_labels(atlas, label_maps[index], f"atlas_labels[{index}]", annotations[index])

        atlases = validate_atlases(map_parallel(load_atlas, range(len(label_maps))))
        result = TargetResult([fuse_scans(scan, atlases, resolved, match_intensities)])
        labels = atlases[0].labels
        assert labels
        legend = labels.legend.merge(legend and legend.select(labels.values))
        input_files = list_input_files([target, mask, sources, label_maps, masks])
        return Result(result, list_modalities(target)[0], scan.image, legend, input_files)


def _load_modalities(source: Any, geometry: ArrayGeometry, name: str) -> tuple[Image, ...]:
    images = [
        modality if isinstance(modality, Image) else to_image(geometry.load_volume(modality, name))
        for modality in list_modalities(source)
    ]
    return resample_to_first(images)
