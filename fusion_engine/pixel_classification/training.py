"""Train a pixel classifier on labelled scans."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.training.defaults import resolve_settings
from fusion_engine.boosting.training.examples import check_examples
from fusion_engine.core.images import Scan
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.label_matching import match_scan_labels
from fusion_engine.core.label_names import has_class_names
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.imaging.masks import compute_valid_mask
from fusion_engine.io.atlases import warn_of_mixed_masks
from fusion_engine.io.validation import raise_input_errors
from fusion_engine.pixel_classification.channels import ChannelLayout, ChannelSelection, SourceChannels
from fusion_engine.pixel_classification.fill import crop_to_field_of_view, inpaint_scan
from fusion_engine.pixel_classification.labels import (
    check_scribbles,
    merge_instances,
    unify_label_indices,
    warn_of_dominant_label,
)
from fusion_engine.pixel_classification.learned_fill import LearnedFill, find_learned_fill
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.objects.training import describe_objects, encode_objects
from fusion_engine.pixel_classification.pixel_size import (
    UNCALIBRATED,
    PixelSize,
    choose_pixel_size,
    compute_resampled_shape,
    get_pixel_size,
)
from fusion_engine.pixel_classification.resizing import resize_example
from fusion_engine.pixel_classification.selection import train_learner
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.pixel_classification.status.training import calibrate_status
from fusion_engine.runtime.errors import InputError


class TrainingSet(NamedTuple):
    """Labelled examples in canonical orientation, and what a model keeps of the scans that they came from."""

    examples: list[Example]
    values: np.ndarray  # the label value of each label index
    pixel_sizes: list[PixelSize]
    modalities: tuple[str, ...]
    metadata: dict[str, Any]  # fields of `PixelModel`


def train_from_scans(
    scans: Sequence[Scan], settings: TrainingSettings, options: InputOptions, has_unlabelled_value: bool
) -> PixelModel:
    """Train a model. `has_unlabelled_value` says that the scans' masks already exclude unlabelled pixels."""
    examples, values, sizes, modalities, metadata = prepare_training_set(scans, settings, options, has_unlabelled_value)
    del scans
    # The in-plane size comes first, because whether the model reads neighbouring slices is chosen from the data.
    pixel_size = choose_pixel_size(sizes)
    examples = _resample_examples(examples, sizes, (None, *pixel_size[1:]))
    boost = resolve_settings(settings.to_boost_settings(), examples, len(values))
    reads_slices = boost.neighbours or boost.fake_3d or boost.z_cut or settings.slicewise is False
    slice_spacing = pixel_size[0] if reads_slices else None
    examples = _resample_examples(examples, sizes, (slice_spacing, None, None))
    learner, scores = train_learner(examples, values, settings, boost)
    pixel_size = slice_spacing if learner.receptive_radius[0] else None, *pixel_size[1:]
    learner = replace(learner, modalities=modalities)
    calibration = calibrate_status(learner, examples)
    return PixelModel(learner, pixel_size=pixel_size, validation_scores=scores, calibration=calibration, **metadata)


def prepare_training_set(
    scans: Sequence[Scan], settings: TrainingSettings, options: InputOptions, has_unlabelled_value: bool
) -> TrainingSet:
    """Match the scans' labels and channels, separate their time frames, remove their fill, and validate them."""
    if not scans:
        raise InputError("there are no training images")
    has_declared_classes = any(scan.annotated_values or scan.annotated_names for scan in scans)
    scans = match_scan_labels(scans)
    assert scans[0].labels
    modalities, legend = scans[0].modalities, scans[0].labels.legend
    palette = next((scan.labels.palette for scan in scans if scan.labels and scan.labels.palette is not None), None)
    warn_of_mixed_masks([scan.labels for scan in scans if scan.labels])
    scans, layout = _select_channels(scans, options.channels)
    scans = [frame for scan in scans for frame in _split_time_lapse(scan)]
    learned_fill = find_learned_fill(scans)
    frames = [(scan, example) for scan in scans if (example := _to_example(scan, learned_fill))]
    if not frames:
        raise InputError("the training images have no labelled pixels outside their fill")
    scans = [scan for scan, _ in frames]
    examples, values = unify_label_indices([example for _, example in frames], scans)
    may_be_scribbles = not (has_unlabelled_value or has_declared_classes or settings.instances)
    if may_be_scribbles:
        check_scribbles(scans)
    sizes = [_get_canonical_pixel_size(scan) if options.resample else UNCALIBRATED for scan in scans]
    del scans, frames
    check_examples(examples, len(values), settings.to_boost_settings())
    has_classes = has_declared_classes or has_class_names(legend.names)
    merged = None if has_classes or settings.instances else merge_instances(examples, values)
    if merged:
        examples, values = merged, np.arange(2)
    if settings.instances:
        training_size = choose_pixel_size(sizes)[2]
        zooms = [size[2] / training_size if size[2] and training_size else 1.0 for size in sizes]
        examples, values, objects = encode_objects(examples, values, zooms)
    else:
        objects = describe_objects(examples, values)
    if has_instances := bool(merged or settings.instances):
        legend, palette = LabelLegend(), None
    if may_be_scribbles:
        warn_of_dominant_label(examples, values)
    metadata = {
        "channels": layout,
        "axes": options.axes,
        "learned_fill": learned_fill,
        "legend": legend,
        "palette": palette,
        "has_merged_instances": has_instances,
        "objects": objects,
    }
    return TrainingSet(examples, values, sizes, modalities, metadata)


def _select_channels(scans: Sequence[Scan], selection: ChannelSelection) -> tuple[list[Scan], ChannelLayout]:
    """Give every scan the same channels in the same order, or raise one error that lists those that lack one."""
    sources = []
    for scan in scans:
        count = len(list(takewhile(lambda image: image.name == scan.image.name, scan.channels)))  # noqa: B023
        count = min(count, len(scan.channels) - len(scan.modalities))
        sources.append(SourceChannels.from_names(scan.image.name, scan.image.header.channel_names, count))
    layout, selected_scans, errors = ChannelLayout.from_sources(sources, selection), [], []
    for scan, source in zip(scans, sources):
        try:
            indices = layout.match_channels(source, selection, "the training set")
        except InputError as error:
            errors.append(str(error))
            continue
        channels = (*(scan.channels[index] for index in indices), *scan.channels[len(source.names) :])
        selected_scans.append(replace(scan, channels=channels))
    raise_input_errors(list(dict.fromkeys(errors)))
    return selected_scans, layout


def _split_time_lapse(scan: Scan) -> Iterator[Scan]:
    """Yield each frame that has labelled pixels of a scan whose z axis is time; yield any other scan itself."""
    if scan.image.header.axes != "TYX":
        yield scan
        return
    assert scan.labels
    for z in range(scan.grid.shape[0]):
        box = slice(z, z + 1), slice(None), slice(None)
        if scan.mask is None or scan.mask[box].any():
            channels = tuple(replace(image.crop(box), header=image.header) for image in scan.channels)
            mask = None if scan.mask is None else scan.mask[box]
            yield replace(scan, channels=channels, labels=scan.labels.crop(box), mask=mask)


def _to_example(scan: Scan, learned_fill: LearnedFill) -> Example | None:
    """Convert a scan to an example in canonical orientation, without its fill. Return None if it is all fill."""
    example = inpaint_scan(scan, learned_fill)
    masks = [mask for mask in (compute_valid_mask(scan, keep_full=True), example.valid) if mask is not None]
    example = replace(example, mask=np.logical_and.reduce(masks) if masks else None)
    field_of_view = crop_to_field_of_view(example.crop_slices, scan.grid.shape)
    if field_of_view is None:
        return None
    read, box = field_of_view
    example = read(0, box[0].stop - box[0].start)
    if scan.mask is None and example.mask is not None and example.mask.all():
        example = replace(example, mask=None)
    return example.map_arrays(find_canonical_reordering(scan.grid).reorder_view)


def _get_canonical_pixel_size(scan: Scan) -> PixelSize:
    size = get_pixel_size(scan.grid, scan.image.header)
    return tuple(size[axis] for axis in find_canonical_reordering(scan.grid).order)


def _resample_examples(examples: Sequence[Example], sizes: Sequence[PixelSize], target: PixelSize) -> list[Example]:
    return [
        resize_example(example, compute_resampled_shape(example.name, example.channels.shape[1:], size, target))
        for example, size in zip(examples, sizes)
    ]
