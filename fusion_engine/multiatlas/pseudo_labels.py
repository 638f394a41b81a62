"""Choose the unlabelled images for self-training: those whose segmentation can be trusted most."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from fusion_engine.core.images import Scan
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.multiatlas.corrector.model import Corrector, FusedFrame
from fusion_engine.multiatlas.leakage import find_leak
from fusion_engine.multiatlas.library import Library, segment_target
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import get_target_concurrency, map_parallel
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

MAX_UNLABELLED_COUNT = 60  # more would add time and memory, and little accuracy
_MAX_DICE_DEFICIT = 0.02  # of an image's predicted Dice, to the median's: the worst results would teach their errors


@dataclass(frozen=True, eq=False)
class _RecordingCorrector(Corrector):
    """A corrector that keeps its inputs."""

    frames: list[FusedFrame] = field(default_factory=list)

    def correct_frame(self, frame: FusedFrame) -> Probabilities:
        self.frames.append(frame)
        return super().correct_frame(frame)


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def select_trusted_frames(library: Library, scans: Sequence[Scan]) -> list[FusedFrame]:
    """Segment `scans` with the trained `library`, and return the corrector's input for the trusted ones.

    Those are `ok`, and their predicted Dice is not far below the median. Images of an atlas's subject are not used,
    since they would leak into its validation.
    """
    infos, subjects = library.segmenter.atlas_infos, {info.subject for info in library.segmenter.atlas_infos}

    def segment_scan(scan: Scan) -> tuple[float, FusedFrame] | None:
        advance()
        if (scan.subject and scan.subject in subjects) or find_leak([scan], infos, library.fingerprints).copies:
            return None
        corrector = _RecordingCorrector(**vars(library.corrector))
        try:
            result = segment_target(replace(library, corrector=corrector), [scan], library.align_target([scan]))
        except InputError as error:  # one image that `segment` would fail must not waste the training
            log.warning("%s: is not learned from (%s)", scan.id, error)
            return None
        # With fewer than three atlases no Dice is predicted, and the status decides alone.
        is_usable = result.status == "ok" and corrector.frames  # an image of another contrast is not corrected
        return (result.columns.get("predicted_dice", 1), corrector.frames[0]) if is_usable else None

    scans = subsample_evenly(scans, MAX_UNLABELLED_COUNT)
    with track_progress("Segmenting the unlabelled images", len(scans)) as advance:
        scored = list(filter(None, map_parallel(segment_scan, scans, get_target_concurrency())))
    min_dice = median([dice for dice, _ in scored] or [0]) - _MAX_DICE_DEFICIT
    frames = [frame for dice, frame in scored if dice >= min_dice]
    log.info("%d of %d unlabelled images are segmented well enough to learn from", len(frames), len(scans))
    return frames
