"""Read what a run's results were computed from: its run.json, and each target's image."""

import json
from pathlib import Path
from typing import Any

from fusion_engine.core.volume import Volume, select_frame
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_volume
from fusion_engine.io.tables import read_text
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.jobs.batch.summary import RUN_FILE


def read_run_record(directory: Path) -> dict[str, Any]:
    """Return the content of the run.json in `directory`; an empty dict if there is none."""
    if not (path := directory / RUN_FILE).exists():
        return {}
    with wrap_read_errors(path):
        return dict(json.loads(read_text(path)))


def read_target_volume(row: Row, run_record: dict[str, Any]) -> Volume:
    """Read the row's image as the run did: it has the grid and the frames of the row's result."""
    axes = run_record.get("settings", {}).get("axes")
    return select_frame(read_volume(row.image, row.series, axes), row.frame)
