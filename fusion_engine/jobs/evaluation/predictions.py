"""Find and read the prediction for each row of the truth."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.manifest import Row
from fusion_engine.io.registry import list_source_files, strip_extension
from fusion_engine.io.validation import check_exists
from fusion_engine.jobs.batch.summary import SUMMARY_FILE, read_summary
from fusion_engine.jobs.evaluation.instance_maps import read_instance_frames
from fusion_engine.jobs.evaluation.run_results import RunResults
from fusion_engine.jobs.manifest.file_patterns import select_images
from fusion_engine.runtime.errors import InputError, UsageError


class PredictionFinder:
    """Finds predictions in a directory, where each is named `<id>_labels` or `<id>`, or takes a single file.

    With `instances`, it prefers `<id>_instances`, and reads instance ids.
    """

    def __init__(self, path: Path, rows: Sequence[Row], instances: bool = False) -> None:
        check_exists(path)
        self._instances = instances
        self._path, self._summary = path, read_summary(path / SUMMARY_FILE)
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        if path.is_dir():
            for entry in select_images(path.iterdir()):
                self._paths_by_stem[strip_extension(entry)].append(entry)
        elif len(rows) == 1:
            self._paths_by_stem[f"{rows[0].stem}_labels"].append(path)
        else:
            raise UsageError(f"{path} is one file, but the truth has {len(rows)} rows; pass a directory")
        # All rows use one suffix: beside `<id>_labels` files, a file named `<id>` could be the truth itself.
        candidates = ["_instances"] * instances + ["_labels", ""]
        suffixes = (suffix for suffix in candidates for row in rows if row.stem + suffix in self._paths_by_stem)
        self._suffix = next(suffixes, candidates[0])
        self._files: dict[str, Path] = {}  # the usable prediction of each row that has one, by id
        for row in rows:
            with suppress(InputError):  # `read_frames` reports it
                self._files[row.id] = self._find_file(row)
        self._results = RunResults(self._files.values())

    def select_rows(self, rows: Sequence[Row], runs: Collection[str]) -> list[Row]:
        """Drop the rows whose predictions other runs than `runs` made. Without `runs`, reject a mixture."""
        excluded = self._results.select_runs(runs)
        return [row for row in rows if self._files.get(row.id) not in excluded]

    def get_origin_columns(self, row: Row) -> dict[str, str]:
        return self._results.get_origin_columns(self._files.get(row.id))

    def read_legend(self, row: Row) -> LabelLegend:
        """Return the names and colours of the run that made the row's prediction."""
        return self._results.read_legend(self._files[row.id]) if row.id in self._files else LabelLegend()

    def has_instances(self, row: Row) -> bool:
        return f"{row.stem}_instances" in self._paths_by_stem

    def list_files(self) -> list[Path]:
        entries = [entry for paths in self._paths_by_stem.values() for entry in paths]
        return [self._path / SUMMARY_FILE, *(file for entry in entries for file in list_source_files(entry))]

    def read_frames(self, row: Row, frame_count: int) -> list[LabelMap]:
        """Read the predicted frames of `row`, whose truth has `frame_count` frames."""
        path = self._find_file(row)
        frames = read_instance_frames(path, row.frame) if self._instances else self._results.read_frames(path, row)
        if len(frames) != frame_count:
            raise InputError(
                f"{path} has {len(frames)} frames, but the truth {row.labels} has {frame_count}; "
                "select the labelled frame in a `frame` column, counting from 1"
            )
        return frames

    def _find_file(self, row: Row) -> Path:
        summary_row = self._summary.get(row.id, {})
        if summary_row.get("status") == "failed":  # a file with its name is stale
            raise InputError(f"{self._path / SUMMARY_FILE} lists it as failed: {summary_row['message']}")
        paths = self._paths_by_stem.get(row.stem + self._suffix)
        if not paths:
            raise InputError(f"{self._path} has no prediction named {row.stem}{self._suffix}")
        if summary_row.get("seg_nrrd"):  # the same labels as the run's NIfTI file
            paths = [path for path in paths if path.name != summary_row["seg_nrrd"]] or paths
        if len(paths) > 1:
            raise InputError(f"found several predictions: {', '.join(map(str, sorted(paths)))}")
        return paths[0]
