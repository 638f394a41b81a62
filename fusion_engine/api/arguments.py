"""Convert the arguments that the public functions have in common."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.images import Image
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.fusion.settings import SIZE_SETTINGS
from fusion_engine.imaging.conversion import to_mask
from fusion_engine.imaging.regridding import embed_in_grid, resample_modality
from fusion_engine.io.adapters import convert_to_volume
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.names import AnyPath
from fusion_engine.io.registry import list_source_files
from fusion_engine.multiatlas.settings import resolve_options
from fusion_engine.runtime.errors import UsageError


def collect_options(settings: AnyPath | None, **options: Any) -> dict[str, Any]:
    """Merge the `settings` file with `options`, in which a size may be a (z, y, x) or (y, x) sequence."""
    for name in SIZE_SETTINGS:
        if isinstance(size := options.get(name), list | tuple | np.ndarray):
            options[name] = size = (1,) * (len(size) == 2) + tuple(size)
            if len(size) == 3 and size[0] != 1 == size[2]:  # such as (7, 7, 1), which must be meant as x first
                text = "x".join(map(str, size))
                raise UsageError(f'{name}={size} is in (z, y, x) order; for x first, write "{text}"')
    return resolve_options(Path(settings) if settings else None, **options)


def list_modalities(source: Any) -> Sequence[Any]:
    return source if isinstance(source, list | tuple) and source else [source]


def resample_to_first(images: Sequence[Image]) -> tuple[Image, ...]:
    """Resample all `images` to the grid of the first."""
    return images[0], *(resample_modality(image, images[0]) for image in images[1:])


def load_mask(source: Any, reference: Image, name: str = "the mask") -> np.ndarray | None:
    """Convert an image or a path to a boolean mask on the grid of `reference`."""
    if source is None:
        return None
    volume = convert_to_volume(source, name=name)
    return embed_in_grid(to_mask(volume), volume, reference)


def list_atlas_entries(sources: Any, name: str) -> list[Any]:
    is_one_image = hasattr(sources, "GetSize") or hasattr(sources, "pixeltype")  # SimpleITK and ANTsPy images iterate
    if is_one_image or isinstance(sources, str | Mapping) or not isinstance(sources, Iterable):
        raise UsageError(f"{name} must be a list, with an entry for each atlas")
    return list(sources)


def list_optional_entries(sources: Any, name: str, atlas_count: int) -> list[Any]:
    entries = [None] * atlas_count if sources is None else list_atlas_entries(sources, name)
    if len(entries) != atlas_count:
        raise UsageError(f"{name} has {len(entries)} entries, but there are {atlas_count} label maps")
    return entries


def list_paths(paths: Any, name: str) -> list[Path]:
    """Convert a path or a list of paths."""
    entries = paths if isinstance(paths, list | tuple) else [paths]
    if not entries or not all(isinstance(entry, str | PathLike) for entry in entries):
        raise UsageError(f"{name} must be the path of a manifest or a library, or a list of such paths")
    return list(map(Path, entries))


def list_input_files(sources: Any) -> list[Path]:
    """List the files that the paths among `sources`, at any depth of lists and dicts, are read from."""
    if isinstance(sources, str | PathLike):
        return list_source_files(Path(sources).absolute())
    entries = sources.values() if isinstance(sources, Mapping) else sources if isinstance(sources, list | tuple) else ()
    return [file for entry in entries for file in list_input_files(entry)]


def load_legend(label_names: AnyPath | Mapping[int, str] | None) -> LabelLegend | None:
    """Convert the `label_names` argument: a file as for `--label-names`, or names by label value."""
    if isinstance(label_names, str | PathLike):
        return read_legend(Path(label_names))
    if label_names is None:
        return None
    if not isinstance(label_names, Mapping) or not all(str(value).isdecimal() for value in label_names):
        raise UsageError(f"label_names must be a path, or a dict of names by label value, got {label_names!r}")
    return LabelLegend({int(value): str(name) for value, name in label_names.items() if int(value)})
