"""The `report` job: collect a run's statuses, volumes and overlays into one HTML page."""

import logging
import math
from pathlib import Path

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.io.tables import parse_number
from fusion_engine.jobs.batch.summary import REVIEW_COLUMN, RUN_FILE, SUMMARY_FILE, read_run_summary
from fusion_engine.jobs.evaluation.report_cards import fill_card
from fusion_engine.jobs.evaluation.report_hearts import find_cardiac_labels, measure_hearts
from fusion_engine.jobs.evaluation.run_inputs import read_run_record
from fusion_engine.jobs.evaluation.run_results import RunResults, read_result_rows, read_run_legend, read_structures
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.reporting.html import TargetCard, is_report, render_report
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

_REPORT_FILE = "report.html"
_MAX_LARGE_OVERLAYS = 200  # the remaining, more confident targets get small ones, to limit the page size
_MAX_CONCURRENT_TARGETS = 4  # each holds a whole image and its labels in memory


def write_report(
    directory: Path, out: Path | None = None, overwrite: bool = False, roles: CardiacLabels | None = None
) -> Path:
    """Write the report of the run in `directory`, and return its path. Replacing a report needs no `overwrite`.

    Heart function is shown for the labels in `roles`, or else for those whose names state their role.
    """
    summary = read_run_summary(directory)
    rows = {row.id: row for row in read_result_rows(directory / SUMMARY_FILE)}
    row_files = [file for row in rows.values() for file in row.list_paths(labels=True)]
    out = out or directory / _REPORT_FILE
    guard = OutputGuard([directory / SUMMARY_FILE, directory / RUN_FILE, *row_files], overwrite or is_report(out))
    guard.check_paths([out])

    cards = [_create_card(directory, row.id, summary.get(row.id, {})) for row in rows.values()]
    results = RunResults(path for card in cards if card.status != "failed" and (path := rows[card.id].labels))
    for mixture in (mixtures := results.describe_mixtures()):
        log.warning("%s; the report gives the run of each result", mixture)
    results.check_synchronized()
    cards.sort(key=lambda card: card.sort_key)
    failed_count = sum(card.status == "failed" for card in cards)
    run_record, structures = read_run_record(directory), read_structures(directory)
    roles = roles if roles and roles.labels else find_cardiac_labels(read_run_legend(directory).names)
    hearts = measure_hearts(list(rows.values()), roles, summary, results) if roles.labels else {}
    with track_progress("Drawing", len(cards)) as advance:

        def draw_card(rank: int) -> None:
            card, row = cards[rank], rows[cards[rank].id]
            if row.labels and (origin := results.origins.get(row.labels)):
                card.run, card.is_edited, card.superseded_by = origin.run, origin.is_edited, origin.superseded_by
            card.object_count = "" if card.is_edited else card.object_count  # it was counted before the edit
            card.heart_function, is_large = hearts.get(card.id), rank < failed_count + _MAX_LARGE_OVERLAYS
            instances = directory / name if (name := summary.get(card.id, {}).get("instances")) else None
            try:
                if card.status != "failed":
                    fill_card(card, row, results, run_record, structures.get(card.id, ()), instances, is_large)
            except InputError as error:
                log.warning("%s has no overlay: %s", card.id, error)
                card.overlay_error = str(error)
            advance()

        map_parallel(draw_card, range(len(cards)), max_concurrency=_MAX_CONCURRENT_TARGETS)

    run_details = {
        name.title(): _flatten_settings(run_record[name]) for name in ("settings", "versions") if name in run_record
    }
    unfinished = [name for name in run_record.get("targets", ()) if name not in rows]
    page = render_report(directory.resolve().name, cards, run_details, unfinished, mixtures)
    with guard.write_atomically(out) as staged_path, staged_path.open("w", -1, "utf-8", "replace") as file:
        file.writelines(page)
    return out


def _create_card(directory: Path, name: str, summary_row: dict[str, str]) -> TargetCard:
    text = summary_row.get("predicted_dice", "")
    predicted_dice = parse_number(text) if text else None
    if predicted_dice is not None and math.isnan(predicted_dice):
        raise InputError(f"{directory / SUMMARY_FILE}: {name} has an invalid predicted_dice, {text!r}")
    status, message, review, count = (
        summary_row.get(column, "") for column in ("status", "message", REVIEW_COLUMN, "object_count")
    )
    return TargetCard(name, status, message, predicted_dice, review.lower(), count)


def _flatten_settings(value: object, name: str = "") -> dict[str, object]:
    """Flatten nested dicts into one, joining their keys with spaces. A nested list is replaced by its length."""
    if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
        return {name: f"{len(value)} entries; see {RUN_FILE}"}
    if not isinstance(value, dict):
        return {name: "automatic" if value is None else value}
    parts = [_flatten_settings(child, f"{name} {key}".strip()) for key, child in value.items()]
    return {key: cell for part in parts for key, cell in part.items()}
