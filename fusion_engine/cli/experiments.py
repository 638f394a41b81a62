"""Options and helpers that `crossval` and `tune` share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fusion_engine.cli.console import finish_batch

if TYPE_CHECKING:
    from fusion_engine.jobs.atlas_source import AtlasSource

LabeledAtlases = Annotated[list[Path], typer.Option(help="A manifest of labelled images. Repeat it to join several.")]
Folds = Annotated[
    int | None, typer.Option(min=2, help="The number of cross-validation folds. [default: one per subject]")
]


def parse_names(values: Sequence[str] | None) -> list[str]:
    """Return the distinct lower-case names in an option that may be repeated or comma-separated."""
    words = (word.strip().lower() for value in values or () for word in value.split(","))
    return list(dict.fromkeys(filter(None, words)))


def open_atlases(
    paths: Sequence[Path], data_root: Path | None, fold_count: int | None, out: Path
) -> tuple["AtlasSource", dict[str, int]]:
    """Return the manifests at `paths` with inferred subjects, and each subject's fold. `out` must be writable."""
    from fusion_engine.io.atomic import check_writable
    from fusion_engine.jobs.atlas_source import AtlasSource
    from fusion_engine.jobs.cross_validation.folds import assign_folds
    from fusion_engine.jobs.cross_validation.subjects import infer_subjects

    source = AtlasSource.from_manifests(paths, data_root)
    check_writable(out)
    source = replace(source, rows=tuple(infer_subjects(source.rows)))
    return source, assign_folds(source.rows, fold_count)


@contextmanager
def exit_if_incomplete(out: Path, shard: str | None = None) -> Iterator[None]:
    """Turn `IncompleteRunError` into a hint to resume, and exit: with status 1 if a row failed, otherwise 0."""
    from fusion_engine.jobs.cross_validation.experiment import IncompleteRunError

    try:
        yield
    except IncompleteRunError as error:
        shard_hint = " without --shard" if shard else ""
        typer.echo(f"Not all atlases are done. Run this again{shard_hint} to complete the results.")
        finish_batch(error.summary, out)
        raise typer.Exit from None
