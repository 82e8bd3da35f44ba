"""A stage's page in the Prefect UI."""

import json
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import httpx
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)

from podia.storage.manifest import Spec
from podia.storage.shards import decode_picture, encode_picture
from podia.storage.store import Store
from podia.tasks.pages import inline
from podia.tasks.references import PREVIEW, Output


def progress_artifact(stage: str) -> Callable[[str, float], None]:
    """Returns a function that shows a line and a share done. A stage that ends before its first call leaves none."""
    made: list[UUID] = []

    def observe(status: str, share: float) -> None:
        with suppress(httpx.HTTPError):  # a server that is away for a while must not cost a stage its work
            if made:
                update_progress_artifact(made[0], 100 * share, status)
            elif share < 1:
                made.append(create_progress_artifact(100 * share, f"{stage}-progress", status))  # type: ignore[arg-type]

    return observe


def publish_artifact(store: Store, spec: Spec, output: Output) -> None:
    """Pictures are inline, so they show whether or not the browser can reach the store."""
    names = sorted(output.pictures, key=lambda name: (name != PREVIEW, name))
    numbers = {name: value for name, value in output.figures.items() if isinstance(value, int | float)}
    details = {name: value for name, value in output.figures.items() if name not in (*numbers, "table")}
    sections = [
        f"# {output.name} ({output.status})",
        *(_picture(name, store.read(output.pictures[name])) for name in names),
        _table(numbers | {"seconds": output.seconds or 0}),
        _verbatim(details | {"files": output.uri, "licences": output.licences}),
        "## Settings",
        _verbatim({name: value for name, value in spec.config.items() if name != "rows"}),
    ]
    if table := output.figures.get("table"):
        create_table_artifact(table, key=f"{output.name}-table")  # the UI shows its cells as plain text
    create_markdown_artifact("\n\n".join(sections), key=output.name)


def _picture(name: str, data: bytes) -> str:
    """An animation is already small, and goes in as it is."""
    moves = name.endswith(".webp")
    address = (
        inline(data, "webp") if moves else inline(encode_picture(decode_picture(data), "JPEG", quality=85), "jpeg")
    )
    caption = " ".join(name.partition(".")[0].split("-")[1:]).capitalize()
    image = f"![{caption or 'Preview'}]({address})"
    return f"## {caption}\n\n{image}" if caption else image


def _table(numbers: dict[str, float]) -> str:
    return "\n".join(["| figure | value |", "| --- | --- |", *(f"| {name} | {x} |" for name, x in numbers.items())])


def _verbatim(values: dict[str, object]) -> str:
    """An indented code block, which no text inside can close."""
    return "\n".join(f"    {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
