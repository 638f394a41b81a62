from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console


def run_review(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run's output directory.")],
    accept: Annotated[list[str] | None, typer.Option(metavar="ID", help="Accept this case. Repeatable.")] = None,
    reject: Annotated[list[str] | None, typer.Option(metavar="ID", help="Reject this case. Repeatable.")] = None,
    add_to: Annotated[
        Path | None, typer.Option(metavar="ATLASES.csv", help="Add the accepted cases to this manifest, or a new one.")
    ] = None,
) -> None:
    """List a run's cases, record edits and decisions in its summary, and turn accepted cases into atlases."""
    from fusion_engine.jobs import review
    from fusion_engine.runtime.errors import UsageError

    if conflicts := sorted({*(accept or ())} & {*(reject or ())}):
        raise UsageError(f"{conflicts[0]} is given to both --accept and --reject")
    decisions = dict.fromkeys(accept or (), review.ACCEPTED) | dict.fromkeys(reject or (), review.REJECTED)
    with console.configure_runtime():
        review.set_reviews(directory, decisions)
        added_ids = review.add_to_atlases(directory, add_to) if add_to else []
        cases = review.list_cases(directory)
    console.print_table(
        [
            {"id": case.row.id, "status": case.status, "predicted_dice": case.predicted_dice}
            | {"edited": "yes" * case.is_edited, "review": case.review}
            for case in cases
        ]
    )
    if add_to:
        typer.echo(f"{add_to} lists {', '.join(added_ids)}")
