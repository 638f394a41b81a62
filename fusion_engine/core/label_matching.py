"""Make the labels of several files comparable: one value per structure, and the values that each file annotates."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusion_engine.core.colors import encode_colors, has_color_values
from fusion_engine.core.images import LabelMap, Scan
from fusion_engine.core.label_names import NameMatch, has_structure_names, match_label_names
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once


class Annotation(NamedTuple):
    """A label map, and the labels that it annotates. With neither values nor names, it annotates all."""

    labels: LabelMap
    annotated_values: tuple[int, ...] | None = None
    annotated_names: tuple[str, ...] = ()


def match_scan_labels(scans: Sequence[Scan]) -> list[Scan]:
    """Apply `match_labels` to labelled scans."""
    if all(scan.annotated_values is None and _is_plain(scan.labels) for scan in scans):
        return list(scans)
    annotations = [
        Annotation(scan.labels, scan.annotated_values, scan.annotated_names) for scan in scans if scan.labels
    ]
    return [replace(scan, **matched._asdict()) for scan, matched in zip(scans, match_labels(annotations), strict=True)]


def match_labels(annotations: Sequence[Annotation], match: NameMatch | None = None) -> list[Annotation]:
    """Give segments of one name, and pixels of one colour, the same value in every label map.

    Earlier maps decide the values. Each result has the `names` and `colors` of all, and no `annotated_names`. Its
    `annotated_values` are sorted, and are among the non-zero values that occur in any map. Without them, a file with
    segment names annotates only the segments that it lists. Labels that a map does not annotate become 0.
    Pass `match`, with one mapping per annotation, if the names were matched with those of further files.
    """
    label_maps = _convert_palettes([annotation.labels for annotation in annotations])
    match = match or match_label_names([labels.table for labels in label_maps])
    colors = {
        mapping.get(value, value): color
        for labels, mapping in reversed([*zip(label_maps, match.mappings)])
        for value, color in labels.colors.items()
    }
    label_maps = [replace(labels, colors=colors) if colors else labels for labels in label_maps]
    matched = [
        _apply_match(annotation._replace(labels=labels), match, mapping)
        for annotation, labels, mapping in zip(annotations, label_maps, match.mappings)
    ]
    if all(values is None for _, values in matched):
        return [Annotation(labels) for labels, _ in matched]
    present = {value for labels, _ in matched for value in labels.values[1:].tolist()}
    return [
        Annotation(labels)
        if values is None or (annotation.annotated_values is None and values >= present)
        else Annotation(labels, tuple(sorted(values & present)))
        for annotation, (labels, values) in zip(annotations, matched)
    ]


def _is_plain(labels: LabelMap | None) -> bool:
    return labels is None or (not labels.names and not labels.colors and labels.palette is None)


def _convert_palettes(label_maps: list[LabelMap]) -> list[LabelMap]:
    """Replace palette indices by colours if any map is in RGB: PNG optimizers convert some files of a set."""
    if all(labels.palette is None for labels in label_maps) or not any(
        has_color_values(labels.values) for labels in label_maps
    ):
        return label_maps
    return [
        labels
        if labels.palette is None
        else replace(labels.replace_values(dict(enumerate(encode_colors(labels.palette.T).tolist()))), palette=None)
        for labels in label_maps
    ]


def _apply_match(annotation: Annotation, match: NameMatch, mapping: dict[int, int]) -> tuple[LabelMap, set[int] | None]:
    """Return the label map with the common values, and the common values that it annotates; None for all."""
    labels = annotation.labels.replace_values(mapping)
    if labels.names != match.names:
        labels = replace(labels, names=match.names)
    present = set(labels.values[1:].tolist())
    if annotation.annotated_values is None and not annotation.annotated_names:
        return labels, {*mapping.values(), *present} if has_structure_names(annotation.labels.names) else None
    annotated = {mapping.get(value, value) for value in annotation.annotated_values or ()}
    annotated |= {_find_named_value(annotation.labels, match, name) for name in annotation.annotated_names}
    if ignored := present - annotated:
        log_once(labels.name, "labels that annotated_labels does not list are ignored", logging.INFO)
    return labels.replace_values(dict.fromkeys(ignored, 0)), annotated


def _find_named_value(labels: LabelMap, match: NameMatch, name: str) -> int:
    if (value := match.find_value(name)) is None:
        raise InputError(
            f"{labels.name}: annotated_labels lists {name!r}, but no segment has that name; its labels are "
            f"{_format_labels(labels)}. List values or segment names, separated by ';'"
        )
    return value


def _format_labels(labels: LabelMap) -> str:
    return ", ".join(f"{value} {labels.names.get(value, '')}".strip() for value in labels.values[1:].tolist()) or "none"
