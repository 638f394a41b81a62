from dataclasses import dataclass

import pytest

from fusion_engine.io.tables import write_table
from fusion_engine.jobs.batch.job import BatchOptions, Outcome
from fusion_engine.jobs.batch.joined_tables import get_part_path
from fusion_engine.jobs.batch.runner import run_batch
from tests.jobs.copy_job import CopyJob, read_events
from tests.support.files import read_table


@dataclass(frozen=True)
class TableJob(CopyJob):
    def copy_row(self, row, out):
        outcome = super().copy_row(row, out)
        if self.suffix != "no table":
            write_table(get_part_path(out, row, "sizes.csv"), [{"id": row.id, row.id: "=1", "suffix": self.suffix}])
            get_part_path(out, row, "colors.txt").write_text(f"colors{self.suffix}")
        return outcome


@dataclass(frozen=True)
class DirectoryJob(CopyJob):
    def list_outputs(self, row):
        return [f"{row.stem}.ome.zarr"]

    def copy_row(self, row, out):
        (out / self.list_outputs(row)[0] / "0").mkdir(parents=True)
        (out / self.list_outputs(row)[0] / "0" / f"chunk{self.suffix}").write_text(row.id + self.suffix)
        self.log_event(row.id)
        return Outcome(columns={"labels": self.list_outputs(row)[0]})


@pytest.fixture
def run_job(tmp_path, rows):
    def run_job(rows=rows, suffix="", job=TableJob, **options):
        return run_batch(job(tmp_path / "events.log", suffix), rows, tmp_path / "out", BatchOptions(**options))

    return run_job


def test_shards_and_resumed_runs_give_the_table_of_one_run(run_job, tmp_path):
    run_job(shard="2/2")
    run_job(shard="1/2")
    sharded = (tmp_path / "out/sizes.csv").read_bytes()
    (tmp_path / "out/sizes.csv").unlink()
    run_job()
    assert (tmp_path / "out/sizes.csv").read_bytes() == sharded
    table = read_table(tmp_path / "out/sizes.csv")
    assert [(row["id"], row["b"]) for row in table[:2]] == [("a", ""), ("b", "=1")]
    assert b"'=1" in sharded
    assert (len(table), len(read_events(tmp_path))) == (5, 7)
    assert (tmp_path / "out/colors.txt").read_text() == "colors"


def test_edited_table_stays_until_a_result_changes_and_is_then_backed_up(run_job, tmp_path):
    run_job()
    (tmp_path / "out/sizes.csv").write_text("notes")
    run_job()
    assert (tmp_path / "out/sizes.csv").read_text() == "notes"
    run_job(suffix="!", overwrite=True)
    assert {row["suffix"] for row in read_table(tmp_path / "out/sizes.csv")} == {"!"}
    assert [path.read_text() for path in (tmp_path / "out/replaced-edits").rglob("sizes.csv")] == ["notes"]


def test_rows_of_edited_results_are_marked_and_those_of_failed_results_removed(run_job, tmp_path):
    run_job()
    (tmp_path / "out/a.txt").write_text("corrected")
    (tmp_path / "b").unlink()
    run_job()
    table = read_table(tmp_path / "out/sizes.csv")
    assert [(row["id"], bool(row["edited"])) for row in table] == [("a", True), *((name, False) for name in "cde")]


def test_table_is_deleted_with_its_last_part(run_job, tmp_path):
    run_job()
    run_job(suffix="no table", overwrite=True)
    assert not (tmp_path / "out/sizes.csv").exists()


def test_directory_output_is_resumed_replaced_and_backed_up_as_a_whole(run_job, rows, tmp_path):
    run_job(rows[:2], job=DirectoryJob)
    (tmp_path / "out/a.ome.zarr/0/chunk").write_text("corrected")
    run_job(rows[:2], job=DirectoryJob)
    assert len(read_events(tmp_path)) == 3
    assert [row["edited"] for row in read_table(tmp_path / "out/summary.csv")] == ["a.ome.zarr", ""]
    run_job(rows[:2], "2", DirectoryJob, overwrite=True)
    assert [path.name for path in (tmp_path / "out/a.ome.zarr/0").iterdir()] == ["chunk2"]
    assert [path.read_text() for path in (tmp_path / "out/replaced-edits").rglob("chunk")] == ["corrected"]
