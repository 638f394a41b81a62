"""The content of a library file in memory: the atlases as they were read, and what was learned from them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fusion_engine.core.images import Scan
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.mirroring import MirrorPairs, add_mirrored_atlases, find_mirror_pairs, infer_mirror_pairs
from fusion_engine.multiatlas.quality import Calibration
from fusion_engine.multiatlas.sides import add_opposite_values, has_sides

if TYPE_CHECKING:
    from fusion_engine.multiatlas.corrector.model import Corrector

log = logging.getLogger(__name__)

_MIN_CALIBRATED_ATLASES = 3  # with fewer, a held-out atlas is segmented from one other, which agrees with itself


@dataclass(frozen=True, eq=False)
class StoredLibrary:
    """Validated atlases in the canonical orientation. Nothing is derived for registration until `build_library`."""

    atlases: Sequence[Scan]  # without their mirror images
    options: dict[str, Any] = field(default_factory=dict)  # overrides of the default settings
    legend: LabelLegend = field(default_factory=LabelLegend)
    mirror_pairs: MirrorPairs | None = None  # None if the atlases are not mirrored
    corrector: "Corrector | None" = None
    calibration: Calibration | None = None
    report: dict[str, Any] = field(default_factory=dict)  # of the cross-validation; its keys are stored
    added_ids: frozenset[str] = frozenset()  # of the atlases that were added or edited after the training
    needs_choices: bool = False  # whether `choose_settings` has yet to complete `options`; never for a file

    @classmethod
    def from_atlases(
        cls, atlases: Sequence[Scan], options: dict[str, Any] | None = None, legend: LabelLegend | None = None
    ) -> Self:
        """Create an untrained library. `legend` takes precedence over the names and colours of the label files."""
        return cls(atlases, options or {}, needs_choices=True).with_legend(legend)

    @property
    def label_values(self) -> np.ndarray:
        assert self.atlases[0].labels
        return self.atlases[0].labels.values

    @property
    def derived_options(self) -> list[str]:
        """The names of the `options` that the atlases or the preset chose, as opposed to the user."""
        return list(self.report.get("preset_options", ()))

    def with_legend(self, legend: LabelLegend | None) -> Self:
        """Add the names and colours of `legend`. An untrained library is mirrored if the names pair the sides."""
        assert self.atlases[0].labels
        own = self.atlases[0].labels.legend.merge(self.legend)
        merged = own.merge(legend)
        merged = merged.select({*own.values, *add_opposite_values(self.label_values[1:].tolist(), merged.names)})
        # A corrector and a calibration were fitted to the fusion of the present atlases.
        if self.calibration or self.corrector or not has_sides(merged.names):
            return replace(self, legend=merged)
        return replace(self, legend=merged, mirror_pairs=find_mirror_pairs(self.atlases, merged.names))

    def with_atlases(self, atlases: Sequence[Scan]) -> Self:
        """Return the library of `atlases`: this library's, matched by id, and more, all validated together.

        What was learned is kept only if every atlas is still present, and the labels and modalities are the same.
        """
        by_id, joined = {atlas.id: atlas for atlas in atlases}, type(self)(atlases)
        previous = [by_id.pop(atlas.id) for atlas in self.atlases if atlas.id in by_id]
        if (
            len(previous) < len(self.atlases)
            or not np.array_equal(joined.label_values, self.label_values)
            or len(atlases[0].channels) != len(self.atlases[0].channels)
        ):
            if self.corrector:
                log.warning("the library's corrector was trained for other atlases or labels, so it is not used")
            return replace(self, atlases=atlases).drop_training()
        edited_ids = {new.id for old, new in zip(self.atlases, previous) if not _has_same_labels(old, new)}
        added_ids = self.added_ids | edited_ids | set(by_id)
        return replace(self, atlases=[*previous, *by_id.values()], added_ids=added_ids).with_legend(None)

    def drop_training(self) -> Self:
        """Return the library without what it learned, and without its `derived_options`."""
        options = {name: value for name, value in self.options.items() if name not in self.derived_options}
        return type(self)(self.atlases, options, self.legend, needs_choices=True).with_legend(None)

    def choose_settings(self) -> Self:
        """Return the library with the options that its atlases choose by leave-one-out, unless it has them."""
        if not self.needs_choices:
            return self
        from fusion_engine.multiatlas.choices import choose_settings

        options, can_mirror = choose_settings(self.atlases, self.options)
        report = self.report | {"preset_options": sorted(options.keys() - self.options.keys())}
        chosen = replace(self, options=options, report=report, needs_choices=False)
        return chosen.infer_symmetry() if can_mirror else chosen

    def infer_symmetry(self) -> Self:
        """Mirror the atlases if they are symmetric. Label names that give a side have decided that already."""
        if has_sides(self.legend.names):
            return self
        return replace(self, mirror_pairs=infer_mirror_pairs(self.atlases))

    def build_library(self, include_learned: bool = True) -> Library:
        """Prepare the atlases, and their mirror images if there are `mirror_pairs`, for registration."""
        if self.needs_choices:
            return self.choose_settings().build_library(include_learned)
        atlases = self.atlases if self.mirror_pairs is None else add_mirrored_atlases(self.atlases, self.mirror_pairs)
        library = replace(Library.from_atlases(atlases, self.options), legend=self.legend)
        if not include_learned or not self.calibration:
            return library
        added_count = len(self.added_ids)
        if added_count and len(self.atlases) - added_count < max(_MIN_CALIBRATED_ATLASES, added_count):
            log.info("the library was prepared with far fewer atlases, so the predicted Dice is calibrated again")
            return replace(library, corrector=self.corrector)
        return replace(library, corrector=self.corrector, calibration=self.calibration)


def _has_same_labels(first: Scan, second: Scan) -> bool:
    assert first.labels and second.labels
    return np.array_equal(first.labels.indices, second.labels.indices)
