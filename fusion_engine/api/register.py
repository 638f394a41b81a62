"""`fe.register`: warp one atlas onto a target."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import binary_fill_holes
from skimage.filters import threshold_otsu

from fusion_engine.api.arguments import collect_options
from fusion_engine.api.geometry import ArrayGeometry
from fusion_engine.api.scans import attach_labels, load_scan, sort_modalities
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.orientation import find_canonical_reordering, reorient_scan
from fusion_engine.io.adapters import convert_to_source_type
from fusion_engine.io.atlases import validate_atlases
from fusion_engine.io.names import AnyPath
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import use_thread_budget


@dataclass(frozen=True, eq=False, repr=False)
class Registration:
    """One atlas on a target's grid, as `register` returns it. It is not constructed directly.

    Its images have the target's type. For a path they are SimpleITK images.

    Attributes
    ----------
    transform : SimpleITK.Transform
        From the target's world coordinates to the atlas's: `sitk.Resample(atlas, target, transform)` warps the atlas.
    image : image
        The warped atlas, with its intensities matched to the target's, as ``fusion-engine register`` writes it.
    labels : image or None
        The warped labels, if the atlas has labels.
    nmi : float
        The normalised mutual information of `image` and the target, from 1 for unrelated images to 2.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> radius = np.hypot(*(np.indices((64, 64)) - 32))
    >>> atlas = np.random.default_rng(0).normal(100.0 * (radius < 16), 5)
    >>> fe.register(np.roll(atlas, 3, axis=1), atlas, radius < 16).labels.shape
    (64, 64)
    """

    transform: sitk.Transform
    image: Any
    labels: Any
    nmi: float
    _method: str

    def __repr__(self) -> str:
        return f"<Registration: {self._method}, {self.transform.GetDimension()}D; NMI {self.nmi:.3f}>"


def register(
    target: Any,
    atlas: Any,
    labels: Any = None,
    *,
    registration: str | None = None,
    spacing: Any = None,
    direction: Any = None,
    origin: Any = None,
    settings: AnyPath | None = None,
    threads: int | None = None,
    **options: Any,
) -> Registration:
    """Register one atlas to a target, as ``fusion-engine register`` does. No input is modified.

    Parameters
    ----------
    target, atlas : image
        The fixed and the moving image: paths, NumPy arrays in (z, y, x) or (y, x) order, or SimpleITK, nibabel or
        ANTsPy images. Several modalities are a dict or a list, as for `segment`.
    labels : image, optional
        The atlas's label map. The registration is confined to the region around its labels, which is faster and
        more accurate there. Default: the region of the atlas's foreground.
    registration : {"dense", "ffd", "affine", "sitk"}, optional
        The method. Default: `dense`.
    spacing, direction, origin : optional
        The geometry of NumPy arrays, as for `segment`: one value for both, or a list of the target's and the atlas's.
    settings : path, optional
        A TOML settings file. `registration` and `options` override it.
    threads : int, optional
        The number of threads. Default: the cores that the process may use.
    **options
        Any registration setting by name, such as `slicewise=False`.

    Returns
    -------
    Registration
        The transform, and the warped image and labels.

    Raises
    ------
    UsageError
        If a setting is unknown or invalid.
    InputError
        If an image cannot be read, or the two differ in modalities, dimension or unit.

    Examples
    --------
    Recover a shift of 3 pixels along x:

    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> radius = np.hypot(*(np.indices((64, 64)) - 32))
    >>> atlas = np.random.default_rng(0).normal(100.0 * (radius < 16), 5)
    >>> transform = fe.register(np.roll(atlas, 3, axis=1), atlas).transform
    >>> np.round(transform.TransformPoint((35, 32))).tolist()
    [32.0, 32.0]
    """
    options = collect_options(settings, registration=registration, **options)
    resolved = SegmentSettings().apply_options(**options).registration
    target_geometry, atlas_geometry = ArrayGeometry(spacing, direction, origin).list_per_image(2)
    with deduplicate_logs(), use_thread_budget(threads):
        fixed, moving = load_scan(target, "the target", target_geometry), load_scan(atlas, "the atlas", atlas_geometry)
        moving = attach_labels(moving, _label_foreground(moving.image) if labels is None else labels, "labels")
        segmenter = Segmenter([reorient_scan(validate_atlases([moving])[0])], resolved)
        frame = segmenter.register_atlases(fixed, segmenter.align_target([fixed]), resolved, full_grid=True)

        def convert_map(array: np.ndarray) -> Any:
            restored = find_canonical_reordering(fixed.grid).restore_array(array)
            return convert_to_source_type(sort_modalities(target)[0][0], restored, fixed.image)

        warped = frame.warped
        warped_labels = LabelMap(warped.labels[0], frame.label_values, fixed.grid).to_values()
        return Registration(
            frame.build_sitk_transform(0),
            convert_map(warped.images[0, 0]),
            None if labels is None else convert_map(warped_labels),
            float(warped.similarity[0]),
            resolved.method,
        )


def _label_foreground(image: Image) -> LabelMap:
    """Label the bright voxels and what they enclose. Registration needs labels to know which region matters."""
    is_bright = image.voxels > threshold_otsu(image.voxels.ravel())
    axis = image.grid.slice_axis or 0
    foreground = binary_fill_holes(is_bright, axes=[other for other in range(3) if other != axis])
    return replace(LabelMap.from_values(foreground.view(np.uint8), image.grid), header=image.header)
