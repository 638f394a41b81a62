"""List the cases of an nnU-Net (version 1 or 2) or Medical Segmentation Decathlon data set from its `dataset.json`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from fusion_engine.io.label_legends import parse_dataset_legend, read_json
from fusion_engine.io.names import escape_file_name
from fusion_engine.io.reading import read_volume
from fusion_engine.io.registry import get_extension, is_slice_file, strip_extension
from fusion_engine.io.validation import list_file_errors, wrap_read_errors
from fusion_engine.io.writing import write_image
from fusion_engine.jobs.manifest.builder import Entry
from fusion_engine.jobs.manifest.file_patterns import select_images
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.runtime.errors import InputError

_log = logging.getLogger(__name__)

_CHANNEL_NAME = re.compile(r"(.+)_(\d{4})")


class _Case(NamedTuple):
    id: str
    images: list[Path]  # one per channel, or one with all channels
    labels: Path | None


def find_dataset_file(source: str) -> Path | None:
    """Return the JSON file that `source` names, or the `dataset.json` of the directory `source`."""
    path = Path(source).expanduser()
    if path.suffix.lower() == ".json":
        return path
    is_dataset = (path / "dataset.json").is_file() and (path / "imagesTr").is_dir()
    return path / "dataset.json" if is_dataset else None


def list_dataset_images(path: Path, is_test: bool, skip_unpaired: bool, out: Path, overwrite: bool) -> list[Entry]:
    """Return one manifest entry per training case, or per test case if `is_test`.

    The Decathlon stores channels on the fourth axis, which means time elsewhere. Each is therefore copied to a file
    of its own, in a directory beside the manifest `out`.
    """
    dataset = read_json(path)
    columns = _name_columns(path, dataset)
    legend = parse_dataset_legend(path, dataset)
    with wrap_read_errors(path):
        cases = natsorted(_list_cases(path.parent.absolute(), dataset, is_test, len(columns)), key=lambda case: case.id)
    if not cases:
        raise InputError(f"{path}: has no {'test' if is_test else 'training'} images")
    errors = {case.id: list_file_errors([*case.images, *filter(None, [case.labels])]) for case in cases}
    messages = [message for case_messages in errors.values() for message in case_messages]
    if messages and (all(errors.values()) or not skip_unpaired):
        raise InputError("\n".join([*messages, "pass --skip-unpaired to skip the cases that lack a file"]))
    for message in messages:
        _log.warning("%s; skipping its case", message)
    for value in (value for value, name in legend.names.items() if name == "ignore"):
        _log.warning("label %d marks unlabelled voxels: give `train --unlabelled %d`, or atlases a mask", value, value)
    entries = []
    for case in (case for case in cases if not errors[case.id]):
        images = case.images
        if len(images) < len(columns) and not is_slice_file(images[0]):
            images = _split_channels(case, len(columns), out.with_name(f"{out.stem}_channels"), overwrite)
        entry: Entry = {"id": case.id, **dict(zip(columns, images))}
        if case.labels:
            entry |= {"labels": case.labels} | ({"label_table": path} if legend else {})
        entries.append(entry)
    return entries


def _name_columns(path: Path, dataset: Mapping[str, Any]) -> list[str]:
    """Return the manifest column of each channel: `image`, then `image_<name>`."""
    channels = dataset.get("channel_names", dataset.get("modality"))
    if not (channels and isinstance(channels, dict)):
        raise InputError(f"{path}: has no channel_names or modality; expected an nnU-Net or Decathlon dataset.json")
    names = [re.sub(r"\W+", "_", str(channels[key])).strip("_").lower() for key in natsorted(channels)]
    is_unique = len(set(names) - {""}) == len(names)
    return ["image", *(f"image_{name}" if is_unique else f"image_{name}_{n}" for n, name in enumerate(names[1:], 1))]


def _list_cases(root: Path, dataset: Mapping[str, Any], is_test: bool, channel_count: int) -> Iterator[_Case]:
    suffix = "Ts" if is_test else "Tr"
    if not is_test and isinstance(dataset.get("dataset"), dict):  # nnU-Net 2 with explicit paths
        for name, case in dataset["dataset"].items():
            yield _Case(name, [root / image for image in case["images"]], root / case["label"])
        return
    items = dataset.get("test" if is_test else "training") or _list_unique_images(root / f"images{suffix}")
    for item in items:
        files = item if isinstance(item, dict) else {"image": item}
        image = root / files["image"]
        name, extension = strip_extension(image), get_extension(image)
        images = [image.with_name(f"{name}_{index:04d}{extension}") for index in range(channel_count)]
        if image.exists() or not any(map(Path.exists, images)):
            images = [image]
        elif is_slice_file(image) and not any(map(Path.exists, images[1:])):  # RGB, in one file
            images = images[:1]
        labels = root / files.get("label", f"labels{suffix}/{image.name}")
        yield _Case(name, images, labels if labels.exists() or not is_test else None)


def _list_unique_images(directory: Path) -> Sequence[Path]:
    """List the images of `directory` without their channel numbers, as the Decathlon's `dataset.json` does."""
    paths = select_images(directory.iterdir()) if directory.is_dir() else []
    matches = [(path, _CHANNEL_NAME.fullmatch(strip_extension(path))) for path in paths]
    return sorted({path.with_name(match[1] + get_extension(path)) if match else path for path, match in matches})


def _split_channels(case: _Case, channel_count: int, directory: Path, overwrite: bool) -> list[Path]:
    volume = read_volume(case.images[0])
    channels = volume.values.reshape(-1, *volume.grid.shape)
    if len(channels) != channel_count:
        raise InputError(f"{volume.name}: has {len(channels)} channel(s), but its dataset.json lists {channel_count}")
    paths = [directory / f"{escape_file_name(case.id)}_{index:04d}.nii.gz" for index in range(channel_count)]
    for path, voxels in zip(paths, channels):
        with OutputGuard(case.images, overwrite).write_atomically(path) as staged_path:
            write_image(staged_path, voxels, volume)
    return paths
