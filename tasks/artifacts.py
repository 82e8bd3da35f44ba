"""A stage's page in the Prefect UI."""

import base64
import json

from prefect.artifacts import create_markdown_artifact

from podia.storage.manifest import Spec
from podia.storage.shards import decode_picture, encode_picture
from podia.storage.store import Store
from podia.tasks.references import Output


def publish_artifact(store: Store, spec: Spec, output: Output) -> None:
    """The picture is inline, so it shows whether or not the browser can reach the store."""
    assert output.preview
    picture = base64.b64encode(encode_picture(decode_picture(store.read(output.preview)), "JPEG", quality=85)).decode()
    numbers = {name: value for name, value in output.figures.items() if isinstance(value, int | float)}
    details = {name: value for name, value in output.figures.items() if name not in numbers}
    sections = [
        f"# {output.name} ({output.status})",
        f"![{output.name}](data:image/jpeg;base64,{picture})",
        _table(numbers | {"seconds": output.seconds}),
        _verbatim(details | {"files": output.uri, "licences": output.licences}),
        "## Settings",
        _verbatim(spec.config),
    ]
    create_markdown_artifact("\n\n".join(sections), key=output.name)


def _table(numbers: dict[str, float]) -> str:
    return "\n".join(["| figure | value |", "| --- | --- |", *(f"| {name} | {x} |" for name, x in numbers.items())])


def _verbatim(values: dict[str, object]) -> str:
    """An indented code block, which no text inside can close."""
    return "\n".join(f"    {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
