"""The self-contained HTML report of a run. It loads no external resource, and escapes all text from the run."""

import base64
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import jinja2

from fusion_engine.reporting.planes import PlaneView

_STATUSES = ("failed", "suspect", "ok")  # most urgent first
_MAX_SHOWN_LABELS = 8  # per card; more colours are hard to distinguish
_JPEG_QUALITY = 72  # trades the size of the page against compression artefacts


class EmbeddedImage(NamedTuple):
    """A view as a JPEG image, to embed in the page."""

    caption: str
    letters: tuple[str, ...]
    width: int
    height: int
    jpeg: str  # in base 64

    @classmethod
    def from_view(cls, view: PlaneView) -> "EmbeddedImage":
        # Chroma subsampling would turn thin contours grey.
        view.pixels.save(jpeg := BytesIO(), "jpeg", quality=_JPEG_QUALITY, subsampling=0, optimize=True)
        return cls(view.caption, view.letters, *view.pixels.size, base64.b64encode(jpeg.getvalue()).decode())


class Structure(NamedTuple):
    """One label of one target."""

    name: str
    color: str  # as in CSS
    sizes: list[float]  # per frame
    predicted_dice: float | None = None
    status: str = ""  # empty if the run did not judge it
    message: str = ""


class HeartFunction(NamedTuple):
    """The measures of one subject's heart."""

    measures: Mapping[str, float]  # by description, with the unit
    message: str


@dataclass
class TargetCard:
    """The content of the report for one target."""

    id: str
    status: str
    message: str
    predicted_dice: float | None
    review: str = ""
    object_count: str = ""
    overlays: dict[str, list[EmbeddedImage]] = field(default_factory=dict)  # by the caption of their frame
    structures: list[Structure] = field(default_factory=list)  # by label value
    unit: str = "mL"
    heart_function: HeartFunction | None = None
    overlay_error: str = ""  # why there is no overlay
    run: str = ""
    is_edited: bool = False
    superseded_by: str = ""  # the run that was to replace this result

    @property
    def sort_key(self) -> tuple[int, float]:
        """The sort key: failed before suspect before ok, then by ascending predicted Dice."""
        rank = _STATUSES.index(self.status) if self.status in _STATUSES else 0
        return rank, math.inf if self.predicted_dice is None else self.predicted_dice

    def split_structures(self) -> tuple[list[Structure], list[Structure]]:
        """Return the structures to show, which are the suspect and the largest ones, and those to fold away."""
        ranked = sorted(self.structures, key=lambda item: (item.status in ("", "ok"), -max(item.sizes)))
        shown = ranked[:_MAX_SHOWN_LABELS]
        return [item for item in self.structures if item in shown], [
            item for item in self.structures if item not in shown
        ]


def is_report(path: Path) -> bool:
    """Return whether `path` is a report that this package wrote."""
    with suppress(OSError), path.open("rb") as file:
        return b'<meta name="generator" content="fusion-engine">' in file.read(200)
    return False


def render_report(
    title: str,
    cards: Sequence[TargetCard],
    tables: Mapping[str, Mapping[str, object]],
    unfinished: Sequence[str],
    mixtures: Sequence[str],
) -> Iterator[str]:
    """Render the page as a stream of strings.

    `tables` maps headings to name-value tables, such as the run's settings. `unfinished` lists ids without a result.
    `mixtures` describes results of several runs; each card then shows its run.
    """
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["format_size"] = lambda value: f"{value:,.0f}" if value > 999 else f"{value:.3g}"
    template = files("fusion_engine.reporting").joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).generate(
        title=title,
        cards=sorted(cards, key=lambda card: card.sort_key),
        counts=Counter(dict.fromkeys(_STATUSES, 0) | Counter(card.status for card in cards)),
        reviews=Counter(card.review for card in cards) if any(card.review for card in cards) else {},
        tables=tables,
        unfinished=unfinished,
        mixtures=mixtures,
    )
