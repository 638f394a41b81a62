"""`fe.segment`: registration, fusion and correction of one target."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_engine.api.arguments import collect_options, list_paths
from fusion_engine.api.geometry import ArrayGeometry
from fusion_engine.api.library import Library, read_atlases
from fusion_engine.api.result import Result
from fusion_engine.api.scans import Target
from fusion_engine.io.names import AnyPath
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import use_thread_budget


def segment(
    target: Any,
    atlases: AnyPath | Sequence[AnyPath] | Library,
    method: str | None = None,
    *,
    spacing: Sequence[float] | None = None,
    direction: Any = None,
    origin: Sequence[float] | None = None,
    mask: Any = None,
    landmarks: AnyPath | Mapping[str, Sequence[float]] | None = None,
    phase: str | None = None,
    subject: str | None = None,
    series: str | int | None = None,
    label_names: AnyPath | Mapping[int, str] | None = None,
    data_root: AnyPath | None = None,
    settings: AnyPath | None = None,
    threads: int | None = None,
    **options: Any,
) -> Result:
    """Segment an image or a cine by registering atlases to it and fusing their labels.

    The atlases are read on every call, so `Library.segment` is faster for a cohort. No input is modified.

    If the target is a copy of an atlas, that atlas and the others of its subject are left out, unless no other
    remains, and a library's corrector is not applied.

    Parameters
    ----------
    target : image, list of images or dict of images
        A path, a NumPy array in (y, x), (z, y, x) or (t, z, y, x) order, or a SimpleITK, nibabel or ANTsPy image.
        Give several modalities as a dict by manifest column, such as `{"image": t1, "image_t2": t2}`, or as a
        list with `image` first and the others in alphabetical order.
    atlases : path, list of paths or Library
        A manifest of labelled images, or a library written by `fusion-engine prepare`. Several are joined.
    method : {"mv", "staple", "pb", "pbaf", "svmaf", "jlf", "jlf-af"}, optional
        The fusion method. Naming one disables a library's corrector. Default: the library's method, or `jlf`.
    spacing : sequence of float, optional
        The voxel size of a NumPy array in millimetres, in the order of its spatial axes. Required for a 3D or 4D
        array if the atlases have thick slices. Default: 1 mm.
    direction, origin : sequence of float, optional
        The orientation and position of a NumPy array, as SimpleITK's `GetDirection()` and `GetOrigin()` return
        them: in LPS millimetres, with x first. Default: the identity, and 0.
    mask : image, optional
        Voxels where it is 0 are ignored, and assigned the background.
    landmarks : path or dict, optional
        A landmark file, or (x, y, z) points in LPS millimetres by name, for the initial alignment.
    phase : str, optional
        Use only the atlases of this phase, such as `"ED"` or `"ES"`, if there are any.
    subject : str, optional
        Exclude the atlases that have this value in their `subject` column.
    series : str or int, optional
        Which series to read, if `target` is a DICOM directory that holds several.
    label_names : path or dict, optional
        A file of names and colours, as for `--label-names`, or the names by label value.
    data_root : path, optional
        The directory that the manifest's paths are relative to. Default: the manifest's directory.
    settings : path, optional
        A TOML settings file. `method` and `options` override it.
    threads : int, optional
        The number of threads. Default: the cores that the process may use.
    **options
        Any setting by name, such as `atlas_count=20`. A size is a string with x first (`"7x7x1"`) or a
        tuple in array order (`(1, 7, 7)`).

    Returns
    -------
    Result
        The labels, the probabilities and the quality status.

    Raises
    ------
    UsageError
        If a setting is unknown or invalid, `atlases` is of another type, `spacing` is required but missing, or
        `subject` is given but no atlas has a subject.
    InputError
        If a file cannot be read, or the target does not match the atlases' modalities, dimension or unit.

    References
    ----------
    Bai, W., Shi, W., Ledig, C., Rueckert, D. (2014). Multi-atlas segmentation with augmented features for
    cardiac MR images. Medical Image Analysis. doi:10.1016/j.media.2014.09.005

    Wang, H., Suh, J., Das, S., Pluta, J., Craige, C., Yushkevich, P. (2013). Multi-atlas segmentation with
    joint label fusion. IEEE Transactions on Pattern Analysis and Machine Intelligence 35(3), 611-623.

    Examples
    --------
    Write three atlases of a ring and their manifest, then segment a ring of another size and position:

    >>> import numpy as np
    >>> import SimpleITK as sitk
    >>> import fusion_engine as fe
    >>> rng = np.random.default_rng(0)
    >>> def make_ring(center, radius):
    ...     distance = np.hypot(*(np.indices((64, 64)) - center))
    ...     labels = (distance < radius).astype(np.uint8) + (distance < 0.6 * radius)
    ...     return 100.0 * labels + rng.normal(0, 5, labels.shape), labels
    >>> rows = [("image", "labels")]
    >>> for radius in (14, 16, 18):
    ...     image, labels = make_ring(32, radius)
    ...     sitk.WriteImage(sitk.GetImageFromArray(image), f"image{radius}.nii")
    ...     sitk.WriteImage(sitk.GetImageFromArray(labels), f"labels{radius}.nii")
    ...     rows.append((f"image{radius}.nii", f"labels{radius}.nii"))
    >>> np.savetxt("atlases.csv", rows, fmt="%s", delimiter=",")
    >>> image, labels = make_ring(28, 15)
    >>> result = fe.segment(image, "atlases.csv", spacing=(1, 1))
    >>> result.status, result.label_values
    ('ok', [0, 1, 2])
    >>> bool(np.mean(result.labels == labels) > 0.99)
    True
    """
    options = collect_options(settings, method=method, **options)
    with deduplicate_logs(), use_thread_budget(threads):
        cells = {"landmarks": landmarks, "phase": phase, "subject": subject}
        loaded = Target.load(target, ArrayGeometry(spacing, direction, origin), mask, series, **cells)
        if not isinstance(atlases, Library):
            atlases = read_atlases(list_paths(atlases, "atlases"), data_root, include_learned="method" not in options)
        return (atlases if label_names is None else atlases.with_label_names(label_names)).segment(loaded, **options)
