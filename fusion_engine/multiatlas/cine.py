"""Segment a cine: find ED and ES, then segment each frame from the atlases nearest in the cardiac cycle."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusion_engine.analysis.cardiac_phase import (
    compute_cycle_positions,
    detect_ed_es_indices,
    find_nearest_phase,
    select_key_frames,
)
from fusion_engine.core.images import Scan
from fusion_engine.core.orientation import reorient_scan
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.imaging.masks import compute_output_mask
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame, Segmenter
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.registration.motion import propagate_atlases, propagate_maps
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

type FrameFuser = Callable[[RegisteredFrame, InitialAlignment], Segmentation]

_COARSE_REGISTRATION = RegistrationSettings(atlas_count=10, refine=False)  # fast; it only has to find ED and ES
_MAX_KEY_SPACING = {"direct": 0.16, "propagate": 0.25}  # fraction of the cycle; wider is faster and less accurate
_MAX_CONCURRENT_KEYS = 4  # each key frame holds its warped atlases in memory


def segment_cine(
    segmenter: Segmenter,
    settings: SegmentSettings,
    frames: Sequence[Scan],
    alignment: InitialAlignment,
    fuse: FrameFuser,
) -> list[Segmentation]:
    """Segment every frame, registering the atlases to key frames only.

    Any other frame receives the nearest key frame's warped atlases (`cine="direct"`) or probabilities
    (`cine="propagate"`) through the motion field between the two. `fuse` segments one registered frame.
    """
    positions = _estimate_cycle_positions(segmenter, frames, alignment).tolist()
    keys = select_key_frames(positions, _MAX_KEY_SPACING[settings.cine])
    nearest_keys = [keys[find_nearest_phase(position, [positions[key] for key in keys])] for position in positions]

    def segment_group(key: int) -> dict[int, Segmentation]:
        candidates = segmenter.select_by_cycle_position(positions[key], alignment)
        registered = segmenter.register_atlases(frames[key], alignment, settings.registration, candidates)
        results = {key: fuse(registered, alignment)}
        for index in (index for index, nearest_key in enumerate(nearest_keys) if nearest_key == key):
            if index != key and settings.cine == "propagate":
                results[index] = propagate_segmentation(results[key], frames[key], frames[index])
            elif index != key:
                source, frame = (reorient_scan(segmenter.convert_frame(frames[i], alignment)) for i in (key, index))
                warped = propagate_atlases(registered.warped, source, frame)
                results[index] = fuse(
                    RegisteredFrame.from_warped(frames[index], warped, registered.label_values), alignment
                )
            advance()
        return results

    with track_progress("Frames", len(frames)) as advance:
        results = ChainMap(*map_parallel(segment_group, keys, max_concurrency=_MAX_CONCURRENT_KEYS))
    return [results[index] for index in range(len(frames))]


def propagate_segmentation(result: Segmentation, source: Scan, frame: Scan) -> Segmentation:
    """Warp `result`, the segmentation of `source`, to `frame` with the motion field between the two."""
    maps = np.stack([result.probabilities.to_label_probability(label) for label in range(len(result.label_values))])
    frame = reorient_scan(frame)
    warped = propagate_maps(maps, reorient_scan(source), frame, result.box)
    if (mask := compute_output_mask(frame)) is not None:
        warped[:, ~mask[result.box]] = np.eye(len(warped), 1)  # one-hot background
    return replace(result, probabilities=Probabilities.from_dense(warped))


def find_ed_es_frames(results: Sequence[Segmentation]) -> tuple[int, int]:
    """Return the zero-based indices of the end-diastolic and the end-systolic frame."""
    return detect_ed_es_indices([result.probabilities.label_indices for result in results])


def _estimate_cycle_positions(segmenter: Segmenter, frames: Sequence[Scan], alignment: InitialAlignment) -> np.ndarray:
    """Segment frame 0 coarsely, propagate it to all frames, and derive the cycle from the label volumes."""
    registered = segmenter.register_atlases(frames[0], alignment, _COARSE_REGISTRATION, list(alignment.transforms))
    first = registered.fuse_labels(FusionSettings("mv"))
    propagated = map_parallel(lambda frame: propagate_segmentation(first, frames[0], frame), frames[1:])
    return compute_cycle_positions(len(frames), *find_ed_es_frames([first, *propagated]))
