"""The app, and what its commands share."""

import json as jsonlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import podia

app = App(name="podia", help=podia.__doc__, default_parameter=Parameter(negative=()), result_action="return_value")

Flag = Annotated[bool, Parameter(show_default=False)]
Texts = Annotated[tuple[str, ...], Parameter(show_default=False)]
Json = Annotated[Flag, Parameter(help="Print one JSON document.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
GeneratorName = Annotated[str, Parameter(help="A folder that podia saved, an EG3D pickle, or a preset's name.")]
Seeds = Annotated[str, Parameter(help="Identities, such as 0-2,7.")]
OutFolder = Annotated[str, Parameter(help="The folder to write to.")]
Preset = Annotated[
    str, Parameter(help="full (the published models; needs a GPU), mini (ships with podia) or photos (with --dataset).")
]
Overrides = Annotated[Texts, Parameter(name="--set", help="One setting, such as finetune.kimg=20; repeat it.")]
StoreUrl = Annotated[
    str | None, Parameter(help="A folder or fsspec URL. By default PODIA_STORE, or else ~/.podia/store.")
]
Debias = Annotated[
    Flag, Parameter(help="Use the paper's subclasses (bear, dog, zootopia, 3D animation characters, human face).")
]
Fast = Annotated[Flag, Parameter(help="Fine-tune by podia's own short recipe, and not the paper's.")]
Preview = Annotated[Flag, Parameter(help="Stop after a few source and target pairs.")]
Overwrite = Annotated[Flag, Parameter(help="Let the results replace others in the folder that --out names.")]
Force = Annotated[Texts, Parameter(help="A stage to run again although it is cached; repeat it.")]
DryRun = Annotated[Flag, Parameter(help="List what is cached, what would run, and how long that should take.")]
Port = Annotated[int, Parameter(help="Of the server that is started, on 127.0.0.1, if PREFECT_API_URL is not set.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options of every command that runs a flow."""

    preset: Preset = "full"
    config: Annotated[Path | None, Parameter(help="A TOML file of settings, laid over the preset.")] = None
    overrides: Overrides = ()
    store: StoreUrl = None
    device: Device = None

    def keywords(self, more_settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """As the Python interface takes them."""
        given = asdict(self)
        return {"settings": settings_of(given.pop("overrides")) | dict(more_settings or {})} | given


def report(json: bool, document: object, lines: Sequence[object]) -> None:
    print(jsonlib.dumps(document, indent=1, default=str) if json else "\n".join(map(str, lines)))


def settings_of(overrides: Sequence[str]) -> dict[str, Any]:
    from podia.presets import parse_override

    return dict(map(parse_override, overrides))


def quoted(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return repr(text)


def records(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """A table with a header."""
    return table([list(row) for row in rows[:1]] + [[str(value) for value in row.values()] for row in rows])


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
