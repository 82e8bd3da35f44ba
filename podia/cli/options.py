"""The app, and what its commands share."""

import json as jsonlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import podia

app = App(name="podia", help=podia.__doc__, default_parameter=Parameter(negative=()), result_action="return_value")

Json = Annotated[bool, Parameter(help="Print one JSON document.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
GeneratorName = Annotated[str, Parameter(help="A folder that podia saved, an EG3D pickle, or a preset's name.")]
Seeds = Annotated[str, Parameter(help="Identities, such as 0-2,7.")]
Truncation = Annotated[float, Parameter(help="0 gives the average identity, and 1 the full variety.")]
OutFolder = Annotated[str, Parameter(help="The folder to write to.")]
Planes = Annotated[bool, Parameter(help="The pickle was trained on NVIDIA's fixed_triplanes branch.")]
Preset = Annotated[str, Parameter(help="full (the published models; needs a GPU) or mini (ships with podia).")]
Config = Annotated[Path | None, Parameter(help="A TOML file of settings, laid over the preset.")]
Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", help="One setting, such as finetune.kimg=20; repeat it.")
]
StoreUrl = Annotated[
    str | None, Parameter(help="A folder or fsspec URL. By default PODIA_STORE, or else ~/.podia/store.")
]
Debias = Annotated[
    bool, Parameter(help="Use the paper's subclasses (bear, dog, zootopia, 3D animation characters, human face).")
]
Preview = Annotated[bool, Parameter(help="Stop after a few source and target pairs.")]
DryRun = Annotated[bool, Parameter(help="List what is cached, what would run, and how long that should take.")]
Port = Annotated[int, Parameter(help="Of the server that is started, on 127.0.0.1, if PREFECT_API_URL is not set.")]


def report(json: bool, document: object, lines: Sequence[object]) -> None:
    print(jsonlib.dumps(document, indent=1, default=str) if json else "\n".join(map(str, lines)))


def settings_of(overrides: Sequence[str]) -> dict[str, Any]:
    from podia.presets import parse_override

    return dict(map(parse_override, overrides))


def quoted(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return repr(text)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
