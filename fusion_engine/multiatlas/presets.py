"""The training effort of `prepare`. It is counted in steps, never in seconds, so that results repeat."""

from dataclasses import dataclass

_BASE_STEPS, _STEPS_PER_FRAME, _MAX_STEPS = 600, 30, 2200  # per network, at a `step_factor` of 1


@dataclass(frozen=True)
class Preset:
    """How much work `prepare` spends on each part of the corrector."""

    step_factor: float
    fold_count: int  # one network is trained per fold
    shared_fraction: float  # of the steps, which two folds' networks take as one network
    tries_boosting: bool
    # Atlases per slice-wise target, or None for the setting's default. Networks make up for fewer atlases.
    atlas_count: int | None

    def count_steps(self, frame_count: int) -> int:
        """Return the training steps per network for `frame_count` atlas frames."""
        return round(self.step_factor * min(_BASE_STEPS + _STEPS_PER_FRAME * frame_count, _MAX_STEPS))


PRESETS = {
    "fast": Preset(0.4, 2, 0.0, False, 10),
    "default": Preset(1.0, 4, 0.6, True, 20),
    "accurate": Preset(2.5, 4, 0.6, True, None),
}
DEFAULT_PRESET = PRESETS["default"]
