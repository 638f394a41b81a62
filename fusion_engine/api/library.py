"""`fe.Library`: atlases that are read once, and optionally a corrector that was trained on them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fusion_engine.api import arguments, scans
from fusion_engine.api.geometry import ArrayGeometry
from fusion_engine.api.result import Result, format_labels
from fusion_engine.core.images import Scan
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.io.archive import is_archive
from fusion_engine.io.atlases import check_modalities, validate_atlases
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.names import AnyPath
from fusion_engine.io.overwrite import InputFiles
from fusion_engine.io.validation import check_exists
from fusion_engine.jobs.atlas_source import AtlasSource, build_library
from fusion_engine.multiatlas import library as multiatlas
from fusion_engine.multiatlas.both_sides import segment_both_sides
from fusion_engine.multiatlas.joining import join_atlases
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.runtime.errors import InputError, UsageError
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import map_parallel, use_thread_budget
from fusion_engine.runtime.validation import check_integer

log = logging.getLogger(__name__)

type LabelNames = AnyPath | Mapping[int, str]


class Library:
    """Atlases in memory, with all that was learned from them: what a library file holds.

    Create one with `from_manifest`, `from_images` or `load`. A library never changes: `prepare`, `add_atlases` and
    `with_label_names` return a new one. It can be pickled, and several threads may share it.

    Attributes
    ----------
    atlas_ids : list of str
        The id of each atlas. `len(library)` is their number.
    label_values : list of int
        The atlases' label values in ascending order, starting with 0 for the background.
    label_names : dict of int to str
        The names by label value.
    has_corrector : bool
        Whether `segment` applies a learned corrector.
    expected_dice : float or None
        The mean Dice in the cross-validation of `prepare`; None before it.

    Examples
    --------
    >>> import numpy as np
    >>> import fusion_engine as fe
    >>> labels = [np.hypot(*(np.indices((64, 64)) - 32)) < radius for radius in (14, 16, 18)]
    >>> images = [np.random.default_rng(0).normal(100.0 * disc, 5) for disc in labels]
    >>> fe.Library.from_images(images, labels, spacing=(1, 1), label_names={1: "disc"})
    <Library: 3 atlases; label 1 disc; not prepared>
    """

    def __init__(self, stored: StoredLibrary, input_files: Sequence[Path] = (), rows: Sequence[Row] = ()) -> None:
        self._stored, self._input_files, self._rows = stored, input_files, rows
        self._built: tuple[str, multiatlas.Library] | None = None  # for the most recent options
        self.atlas_ids = [atlas.id for atlas in stored.atlases]
        self.label_values: list[int] = stored.label_values.tolist()
        self.label_names = dict(stored.legend.names)
        self.has_corrector = stored.corrector is not None
        self.expected_dice: float | None = stored.report.get("expected_dice")

    def __len__(self) -> int:
        return len(self.atlas_ids)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self._stored, self._input_files, self._rows)

    def __repr__(self) -> str:
        state = "not prepared"
        if self.expected_dice is not None:
            state = f"{'corrector' if self.has_corrector else 'no corrector'}; expected Dice {self.expected_dice:.3f}"
        labels = format_labels(self.label_values, self.label_names)
        return f"<Library: {len(self)} atlas{'es' * (len(self) != 1)}; {labels}; {state}>"

    @classmethod
    def from_manifest(
        cls,
        manifest: AnyPath | Sequence[AnyPath],
        *,
        label_names: LabelNames | None = None,
        data_root: AnyPath | None = None,
        settings: AnyPath | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> Self:
        """Read the atlases that a manifest lists.

        Parameters
        ----------
        manifest : path or list of paths
            A manifest with `image` and `labels` columns. Several are joined.
        label_names : path or dict, optional
            A file of names and colours, as for `--label-names`, or the names by label value.
        data_root : path, optional
            The directory that the manifest's paths are relative to. Default: the manifest's directory.
        settings : path, optional
            A TOML settings file. `options` override it.
        threads : int, optional
            The number of threads. Default: the cores that the process may use.
        **options
            Any setting by name, such as `atlas_count=20`. The library keeps them, for `prepare` and `segment`.

        Returns
        -------
        Library
            A library without a corrector.

        Raises
        ------
        InputError
            If a file cannot be read, or the atlases are inconsistent.

        Examples
        --------
        >>> import numpy as np
        >>> import SimpleITK as sitk
        >>> import fusion_engine as fe
        >>> disc = (np.hypot(*(np.indices((64, 64)) - 32)) < 16).astype(np.uint8)
        >>> sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(0).normal(100.0 * disc, 5)), "a.nii")
        >>> sitk.WriteImage(sitk.GetImageFromArray(disc), "a_labels.nii")
        >>> np.savetxt("atlases.csv", ["image,labels", "a.nii,a_labels.nii"], fmt="%s")
        >>> fe.Library.from_manifest("atlases.csv").atlas_ids
        ['a']
        """
        options, legend = arguments.collect_options(settings, **options), arguments.load_legend(label_names)
        paths = arguments.list_paths(manifest, "manifest")
        with deduplicate_logs(), use_thread_budget(threads):
            source = AtlasSource.from_manifests(paths, Path(data_root) if data_root else None)
            stored = StoredLibrary.from_atlases(source.load_scans(), options, legend)
        return cls(stored, [*source.paths, *source.list_files()], source.rows)

    @classmethod
    def from_images(
        cls,
        images: Iterable[Any],
        labels: Iterable[Any],
        *,
        spacing: Any = None,
        direction: Any = None,
        origin: Any = None,
        ids: Iterable[str] | None = None,
        subjects: Iterable[str | None] | None = None,
        phases: Iterable[str | None] | None = None,
        masks: Iterable[Any] | None = None,
        landmarks: Iterable[Any] | None = None,
        annotated_labels: Iterable[Any] | None = None,
        label_names: LabelNames | None = None,
        settings: AnyPath | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> Self:
        """Create a library from images and label maps. It holds copies, so they may be modified afterwards.

        Parameters
        ----------
        images : iterable
            Per atlas a path, a NumPy array in (z, y, x) or (y, x) order, or a SimpleITK, nibabel or ANTsPy image.
            Several modalities are a dict or a list, as for `segment`.
        labels : iterable of images
            One label map per atlas, on its image's grid.
        spacing, direction, origin : optional
            The geometry of NumPy arrays, as for `segment`: one value for all atlases, or a list with one per atlas.
        ids, subjects, phases, masks, landmarks, annotated_labels : iterable, optional
            The manifest's columns, each with one entry per atlas; None is an empty cell. Default ids count from 0.
        label_names : path or dict, optional
            A file of names and colours, as for `--label-names`, or the names by label value.
        settings : path, optional
            A TOML settings file. `options` override it.
        threads : int, optional
            The number of threads. Default: the cores that the process may use.
        **options
            Any setting by name, such as `atlas_count=20`. The library keeps them, for `prepare` and `segment`.

        Returns
        -------
        Library
            A library without a corrector.

        Raises
        ------
        UsageError
            If a per-atlas argument does not have one entry per label map, or two ids are equal.
        InputError
            If an image cannot be read, or the atlases are inconsistent.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = [np.hypot(*(np.indices((64, 64)) - 32)) < radius for radius in (14, 16)]
        >>> images = [np.random.default_rng(0).normal(100.0 * disc, 5) for disc in labels]
        >>> library = fe.Library.from_images(images, labels, spacing=[(1, 1), (0.9, 0.9)], ids=["a", "b"])
        >>> library.atlas_ids, library.label_values
        (['a', 'b'], [0, 1])
        """
        options, legend = arguments.collect_options(settings, **options), arguments.load_legend(label_names)
        label_maps = arguments.list_atlas_entries(labels, "labels")
        given = {"images": arguments.list_atlas_entries(images, "images"), "ids": ids, "subjects": subjects}
        given |= {"phases": phases, "masks": masks, "landmarks": landmarks, "annotated_labels": annotated_labels}
        columns = {name: arguments.list_optional_entries(given[name], name, len(label_maps)) for name in given}
        atlas_ids = [str(index if name is None else name) for index, name in enumerate(columns["ids"])]
        if len(set(atlas_ids)) < len(atlas_ids):
            raise UsageError(f"ids must be unique, but {max(atlas_ids, key=atlas_ids.count)!r} is repeated")
        geometries = ArrayGeometry(spacing, direction, origin).list_per_image(len(label_maps))

        def load_atlas(index: int) -> Scan:
            row = {name: column[index] for name, column in columns.items()}
            cells = {"mask": row["masks"], "landmarks": row["landmarks"], "subject": row["subjects"]}
            scan = scans.load_scan(row["images"], f"images[{index}]", geometries[index], phase=row["phases"], **cells)
            atlas = scans.attach_labels(scan, label_maps[index], f"labels[{index}]", row["annotated_labels"])
            return _copy_arrays(reorient_scan(replace(atlas, id=atlas_ids[index])))

        with deduplicate_logs(), use_thread_budget(threads):
            atlases = validate_atlases(map_parallel(load_atlas, range(len(label_maps))))
            for atlas in atlases:
                check_modalities(atlas, len(atlases[0].channels), atlases[0].modalities)
            stored = StoredLibrary.from_atlases(atlases, options, legend)
        return cls(stored, arguments.list_input_files([columns["images"], label_maps, columns["masks"]]))

    @classmethod
    def load(cls, path: AnyPath, *, threads: int | None = None) -> Self:
        """Read a file that `save` or ``fusion-engine prepare`` wrote.

        Parameters
        ----------
        path : path
            The library file.
        threads : int, optional
            The number of threads. Default: the cores that the process may use.

        Returns
        -------
        Library
            The library, with its settings, label names and corrector.

        Raises
        ------
        InputError
            If the file is missing, is corrupt or has an unsupported format version.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> disc = np.hypot(*(np.indices((64, 64)) - 32)) < 16
        >>> fe.Library.from_images([np.random.default_rng(0).normal(100.0 * disc, 5)], [disc]).save("disc.library")
        >>> fe.Library.load("disc.library")
        <Library: 1 atlas; label 1; not prepared>
        """
        from fusion_engine.multiatlas.library_file import read_library

        check_exists(path := Path(path))
        if path.suffix.lower() == ".csv" and not is_archive(path):
            raise InputError(f"{path}: is not a library file; read a manifest with Library.from_manifest")
        with deduplicate_logs(), use_thread_budget(threads):
            return cls(read_library(path))

    def save(self, path: AnyPath) -> None:
        """Write the library file that `load` and ``fusion-engine segment`` read. It contains the atlas images.

        Parameters
        ----------
        path : path
            The exact path to write. An existing file is replaced, unless it is the manifest or a file of an atlas.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> disc = np.hypot(*(np.indices((64, 64)) - 32)) < 16
        >>> fe.Library.from_images([np.random.default_rng(0).normal(100.0 * disc, 5)], [disc]).save("disc.library")
        """
        from fusion_engine.multiatlas.library_file import write_library

        InputFiles(self._input_files).check_output(path := Path(path))
        report = {key: value for key, value in self._stored.report.items() if key != "recipe"}  # `prepare`'s own hash
        write_library(path, replace(self._stored, report=report))

    def add_atlases(self, atlases: "Library | AnyPath | Sequence[AnyPath]", *, threads: int | None = None) -> Self:
        """Join further atlases, as a repeated `--atlases` does. `prepare` then continues from what was learned.

        Parameters
        ----------
        atlases : Library, path or list of paths
            A library, or manifests and library files. An atlas with the id and the image of one here replaces it.
        threads : int, optional
            The number of threads. Default: the cores that the process may use.

        Returns
        -------
        Library
            A new library with the settings of this one, and with its corrector unless there are new labels.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> labels = [np.hypot(*(np.indices((64, 64)) - 32)) < radius for radius in (14, 16, 18)]
        >>> images = [np.random.default_rng(0).normal(100.0 * disc, 5) for disc in labels]
        >>> library = fe.Library.from_images(images[:2], labels[:2])
        >>> library.add_atlases(fe.Library.from_images(images[2:], labels[2:], ids=["new"])).atlas_ids
        ['0', '1', 'new']
        """
        with deduplicate_logs(), use_thread_budget(threads):
            if not isinstance(atlases, Library):
                atlases = read_atlases(arguments.list_paths(atlases, "atlases"), None, include_learned=False)
            stored = self._stored.with_atlases(join_atlases([self._stored.atlases, atlases._stored.atlases]))
            stored = stored.with_legend(atlases._stored.legend.merge(stored.legend))
        return type(self)(stored, [*self._input_files, *atlases._input_files], [*self._rows, *atlases._rows])

    def with_label_names(self, label_names: LabelNames) -> Self:
        """Name the labels, as `--label-names` does.

        Parameters
        ----------
        label_names : path or dict
            A file of names and colours, or the names by label value. They take precedence over the present ones.

        Returns
        -------
        Library
            A new library with the same atlases.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> disc = np.hypot(*(np.indices((64, 64)) - 32)) < 16
        >>> library = fe.Library.from_images([np.random.default_rng(0).normal(100.0 * disc, 5)], [disc])
        >>> library.with_label_names({1: "disc"}).label_names
        {1: 'disc'}
        """
        return type(self)(self._stored.with_legend(arguments.load_legend(label_names)), self._input_files, self._rows)

    def prepare(
        self,
        preset: str = "default",
        *,
        training_steps: int | None = None,
        unlabelled_images: AnyPath | Iterable[Any] | None = None,
        spacing: Any = None,
        direction: Any = None,
        origin: Any = None,
        threads: int | None = None,
    ) -> Self:
        """Train a corrector and calibrate the quality status by cross-validation, as ``fusion-engine prepare`` does.

        Parameters
        ----------
        preset : {"fast", "default", "accurate"}
            The training effort.
        training_steps : int, optional
            The steps per network, instead of the preset's. 0 trains no network.
        unlabelled_images : path or iterable of images, optional
            A manifest or a list of images without labels, to learn from too.
        spacing, direction, origin : optional
            The geometry of NumPy arrays among `unlabelled_images`, as for `from_images`.
        threads : int, optional
            The number of threads. Default: the cores that the process may use. It does not affect the result.

        Returns
        -------
        Library
            A new library. With a single subject, nothing can be learned.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> rng = np.random.default_rng(0)
        >>> labels = [np.hypot(*(np.indices((64, 64)) - 2 * radius)) < radius for radius in (13, 16, 19)]
        >>> library = fe.Library.from_images([rng.normal(100.0 * disc, 20) for disc in labels], labels)
        >>> library.prepare("fast", training_steps=0).expected_dice > 0.9
        True
        """
        from fusion_engine.jobs.prepare import list_linked_ids, load_unlabelled_scans
        from fusion_engine.multiatlas.preparation import prepare_library

        if training_steps is not None:
            check_integer("training_steps", training_steps, 0)
        with deduplicate_logs(), use_thread_budget(threads):
            if isinstance(unlabelled_images, str | PathLike):
                unlabelled = load_unlabelled_scans(read_manifest(unlabelled_images))
            else:
                unlabelled = _load_unlabelled_images(unlabelled_images, ArrayGeometry(spacing, direction, origin))
            stored = prepare_library(self._stored, preset, training_steps, unlabelled, list_linked_ids(self._rows))
        return type(self)(stored, self._input_files, self._rows)

    def segment(
        self,
        target: Any,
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
        settings: AnyPath | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> Result:
        """Segment an image or a cine. The first call prepares the atlases for registration, and later ones reuse them.

        Parameters
        ----------
        target, method, spacing, direction, origin, mask, landmarks, phase, subject, series, threads : optional
            As for `fusion_engine.segment`. Only `target` is required.
        settings, **options : optional
            A TOML settings file and settings by name, which override the library's for this call.

        Returns
        -------
        Result
            The labels, the probabilities and the quality status.

        Examples
        --------
        >>> import numpy as np
        >>> import fusion_engine as fe
        >>> rng = np.random.default_rng(0)
        >>> *labels, truth = [np.hypot(*(np.indices((64, 64)) - 32)) < radius for radius in (14, 16, 18, 15)]
        >>> library = fe.Library.from_images([rng.normal(100.0 * disc, 5) for disc in labels], labels)
        >>> result = library.segment(rng.normal(100.0 * truth, 5), spacing=(1, 1))
        >>> bool(np.mean(result.labels == truth) > 0.99)
        True
        """
        options = arguments.collect_options(settings, method=method, **options)
        with deduplicate_logs(), use_thread_budget(threads):
            if not isinstance(target, scans.Target):
                cells = {"landmarks": landmarks, "phase": phase, "subject": subject}
                target = scans.Target.load(target, ArrayGeometry(spacing, direction, origin), mask, series, **cells)
            frames, reference = target.frames, target.frames[0].image
            if frames[0].subject and not any(atlas.subject for atlas in self._stored.atlases):
                raise UsageError(
                    f"subject={frames[0].subject!r} can exclude nothing, since no atlas has a subject; "
                    "add a `subject` column to the atlases' manifest, or omit subject="
                )
            library = self._get_built_library(options)
            if target.lacks_spacing:
                if reference.grid.slice_axis is None and library.segmenter.is_slicewise:
                    raise UsageError("the atlases have thick slices, so the target needs its spacing=")
                log.warning("no spacing= was given, so the target's voxels are taken as 1 mm")
            library = library.exclude_target(frames)
            result = segment_both_sides(library, frames, library.align_target(frames))
            input_files = [*self._input_files, *target.input_files]
            names = labels.names if (labels := self._stored.atlases[0].labels) else {}
            return Result(result, target.source, reference, library.legend, input_files, target.series, names)

    def _get_built_library(self, options: dict[str, Any]) -> multiatlas.Library:
        key, built = repr(sorted(options.items())), self._built
        if built is None or built[0] != key:
            self._built = built = key, build_library(self._stored, options)
        return built[1]


def read_atlases(paths: Sequence[Path], data_root: AnyPath | None, include_learned: bool) -> Library:
    """Read and join manifests and library files, as a repeated `--atlases` does."""
    source = AtlasSource.from_paths(paths, Path(data_root) if data_root else None)
    return Library(source.read_stored_library(include_learned), [*source.paths, *source.list_files()], source.rows)


def _load_unlabelled_images(images: Iterable[Any] | None, geometry: ArrayGeometry) -> list[Scan]:
    sources = [] if images is None else arguments.list_atlas_entries(images, "unlabelled_images")
    return [
        frame
        for index, (source, image_geometry) in enumerate(zip(sources, geometry.list_per_image(len(sources))))
        for frame in scans.load_frames(source, f"unlabelled_images[{index}]", image_geometry)
    ]


def _copy_arrays(atlas: Scan) -> Scan:
    """Copy the voxels and labels, which may share memory with the caller's arrays."""
    assert atlas.labels
    channels = tuple(replace(image, voxels=image.voxels.copy()) for image in atlas.channels)
    return replace(atlas, channels=channels, labels=replace(atlas.labels, indices=atlas.labels.indices.copy()))
