"""Presets, settings files and `key=value` overrides, merged into one table."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from podia.errors import InputError
from podia.storage.tables import read_file

MAX_BYTES = 2**20
FOLDER = Path(__file__).parent
CGNERF = FOLDER / "cgnerf"
NAMES = tuple(sorted(path.stem for path in FOLDER.glob("*.toml")))

Table = dict[str, Any]
Settings = TypeVar("Settings", bound=BaseModel)


def read_settings(
    preset: str, file: str | Path | None = None, overrides: Mapping[str, Any] | None = None, folder: Path = FOLDER
) -> Table:
    """A preset, under a file, under overrides whose keys are dotted.

    With the setting `fast`, the preset's `when_fast` tables come first, and their `finetune` replaces its own.
    """
    if preset not in (names := sorted(path.stem for path in folder.glob("*.toml"))):
        raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(names)}.")
    table, changes = _read_preset(folder, preset), read_changes(file, overrides)
    when_fast = table.pop("when_fast", {})
    if when_fast and changes.get("fast", table.get("fast")):
        table = merge(table | {"finetune": {}}, when_fast)
    return merge(table, changes)


def _read_preset(folder: Path, name: str) -> Table:
    table = _read(folder / f"{name}.toml")
    return merge(_read_preset(folder, table.pop("extends")), table) if "extends" in table else table


def read_changes(file: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Table:
    """What a file and overrides lay over a preset, as one table."""
    table = _read(Path(file).expanduser()) if file else {}
    for key, value in (overrides or {}).items():
        for name in reversed(key.split(".")):
            value = {name: value}
        table = merge(table, value)
    return table


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes key=value, such as finetune.kimg=20, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def validate(model: type[Settings], table: Table) -> Settings:
    """Names the first wrong setting, and the likely one for an unknown key."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        fault = error.errors()[0]
        key, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            known, value = _keys(model), fault["input"]
            while isinstance(value, dict) and value:
                name, value = next(iter(value.items()))
                key = f"{key}.{name}"
            if key in known:
                raise InputError(f"{key} belongs to the other recipe. Add --fast, or leave it out.") from None
            same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
            (likely,) = difflib.get_close_matches(key, same_ending or known, n=1, cutoff=0)
            raise InputError(f"There is no setting {key!r}. Did you mean {likely!r}?") from None
        raise InputError(f"{key} cannot be {fault['input']!r}: {message}." if key else f"{message}.") from None


def _keys(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        groups = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        keys += [f"{name}.{key}" for group in groups for key in _keys(group)] if groups else [name]
    return keys


def _read(file: Path) -> Table:
    """A model whose location starts with ./ or ../ lies relative to the file."""
    try:
        table = tomllib.loads(read_file(file, MAX_BYTES).decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"Cannot read {file} as TOML in UTF-8: {error}.") from error
    models = table.get("models")
    for role, location in models.items() if isinstance(models, dict) else ():
        if isinstance(location, str) and location.startswith(("./", "../")):
            table["models"][role] = str(file.parent.resolve() / location)
    return table


def merge(base: Table, changes: Table) -> Table:
    return base | {
        key: merge(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
