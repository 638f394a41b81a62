"""The OME-XML of a TIFF data set, which may span several files and describe several images."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import tifffile

from fusion_engine.io.formats.dimensions import select_position
from fusion_engine.runtime.errors import InputError

COMPANION_EXTENSION = ".companion.ome"
_PREVIEW_NAME_PATTERN = re.compile(r"label|macro|overview|preview|thumbnail", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class OmeImage:
    """One `Image` element of the OME-XML that is stored in `metadata_path`."""

    metadata_path: Path
    root: Element
    element: Element

    @property
    def name(self) -> str:
        return self.element.get("Name", "")

    @cached_property
    def pixels(self) -> Element:
        return self.element.findall("{*}Pixels")[0]

    @property
    def plane_size(self) -> tuple[int, int]:
        return int(self.pixels.attrib["SizeX"]), int(self.pixels.attrib["SizeY"])

    @cached_property
    def files(self) -> list[Path]:
        """The files that hold the planes, each once."""
        own_uuid = None if is_companion(self.metadata_path) else self.root.get("UUID")
        # A file that was renamed still refers to itself by its UUID.
        names = dict.fromkeys(
            "" if reference is None or (own_uuid and reference.text == own_uuid) else reference.get("FileName", "")
            for reference in (data.find("{*}UUID") for data in self.pixels.iterfind("{*}TiffData"))
        )
        return [self.metadata_path.parent / name if name else self.metadata_path for name in names]

    @property
    def channel_names(self) -> list[str]:
        return [channel.get("Name") or channel.get("Fluor", "") for channel in self.pixels.iterfind("{*}Channel")]

    def open_file(self) -> tifffile.TiffFile:
        """Open the data set so that this image is its only series."""
        host = self.files[0] if is_companion(self.metadata_path) else self.metadata_path
        root = Element(self.root.tag, {} if is_companion(self.metadata_path) else self.root.attrib)
        root.extend([self.element, *self.root.iterfind("{*}StructuredAnnotations")])
        for reference in self.pixels.iterfind("{*}TiffData/{*}UUID[@FileName]"):  # tifffile resolves them from `host`
            target = self.metadata_path.parent / reference.attrib["FileName"]
            reference.set("FileName", os.path.relpath(target, host.parent))
        # Micro-Manager's own index would join the positions again.
        return tifffile.TiffFile(host, omexml=ElementTree.tostring(root, "unicode"), is_mmstack=False, is_shaped=False)


def is_companion(path: Path) -> bool:
    return path.name.lower().endswith(COMPANION_EXTENSION)


def read_images(path: Path, xml: str | bytes) -> list[OmeImage]:
    """Return the images with pixel data in `xml`, the metadata of `path`, or in the file that `xml` refers to."""
    root = ElementTree.fromstring(xml)
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        metadata_path = path.parent / pointer.attrib["MetadataFile"]
        check_files_exist(path, [metadata_path])
        path = metadata_path
        root = ElementTree.fromstring(path.read_bytes() if is_companion(path) else tifffile.tiffcomment(path) or "")
    _make_uuids_distinct(root)
    images = [OmeImage(path, root, element) for element in root.iterfind("{*}Image")]
    if is_companion(path) and not any(image.files for image in images):
        raise InputError(f"{path}: names no TIFF files; give the TIFF file itself")
    return [image for image in images if image.files] or images


def filter_by_file(path: Path, images: list[OmeImage]) -> list[OmeImage]:
    """Return the images that have planes in `path`, or all `images` if none has."""
    return [image for image in images if path in image.files] or images


def select_image(path: Path, images: list[OmeImage], series: str | None) -> OmeImage:
    """Select the position with the number or name `series`, or else the only one in `path`."""
    positions = [image for image in images if not _is_preview(image, images[0])]
    if not series and len(candidates := filter_by_file(path, positions)) == 1:
        return candidates[0]
    return positions[select_position(path, [image.name for image in positions], series)]


def check_files_exist(path: Path, files: list[Path]) -> None:
    if missing := [file for file in files if not file.is_file()]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{path}: is part of a multi-file OME-TIFF, but {missing[0]}{others} cannot be found; "
            "keep all files of the data set together, under their original names"
        )


def _make_uuids_distinct(root: Element) -> None:
    """Identify the files by name if several share a UUID, or have none: tifffile would read one file for all."""
    references = root.findall("{*}Image/{*}Pixels/{*}TiffData/{*}UUID[@FileName]")
    if len({reference.text for reference in references}) < len({reference.get("FileName") for reference in references}):
        root.attrib.pop("UUID", None)
        for reference in references:
            reference.text = reference.get("FileName")


def _is_preview(image: OmeImage, first: OmeImage) -> bool:
    """Return whether `image` is a photograph of the slide or a reduced copy, rather than another field of view."""
    if image.plane_size == first.plane_size:
        return False
    pixel_size = image.pixels.get("PhysicalSizeX")
    is_reduced = all(size <= full_size // 2 + 1 for size, full_size in zip(image.plane_size, first.plane_size))
    has_same_pixel_size = pixel_size is not None and pixel_size == first.pixels.get("PhysicalSizeX")
    return bool(_PREVIEW_NAME_PATTERN.search(image.name)) or (is_reduced and not has_same_pixel_size)
