"""Tables as spreadsheets save them, and as they can safely open them."""

import csv
import difflib
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from podia.errors import InputError

T = TypeVar("T")
SEPARATORS = ",;\t"
_NO_SEPARATOR = "\x1f"


def read_file(path: Path, limit: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limit + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB, the limit for a file of its kind.")
    return data


def text_lines(data: bytes, name: object) -> list[str]:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").readlines()
    except UnicodeError as error:
        raise InputError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8', or as plain text in UTF-8.") from error


def headings(line: str, key: str) -> list[str]:
    """The line's cells, if it is a header with a column named `key`."""
    return names if key in (names := _names(line, _separator(line, key))) else []


def read_table(
    lines: list[str],
    name: object,
    fields: Sequence[str],
    convert: Callable[[dict[str, str]], T],
    start: int | None = None,
) -> list[T]:
    """Each row's filled cells among `fields`, converted. The header is at `start`, or has the first of the fields."""
    key = fields[0]
    if start is None and (start := next((n for n, line in enumerate(lines) if headings(line, key)), None)) is None:
        raise InputError(f"{name} has no column headed {key!r}.")
    reader = csv.reader(lines[start:], delimiter=_separator(lines[start], key), skipinitialspace=True, strict=True)
    try:
        columns = _columns(name, next(reader), fields)
        return [convert(_cells(columns, row, fields)) for row in reader if "".join(row).strip()]
    except (csv.Error, ValueError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            cause = f"{fault['loc'][0]} cannot be {fault['input']!r}: {fault['msg'].removeprefix('Value error, ')}"
        raise InputError(f"{name}, line {start + reader.line_num}: {cause}.") from error


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)


def _heading(cell: str) -> str:
    return "_".join(cell.lower().split())


def _names(line: str, separator: str) -> list[str]:
    return [_heading(cell.strip().strip('"')) for cell in line.split(separator)]


def _separator(line: str, key: str) -> str:
    """What divides a header's cells. With one column there is none, so a comma in a cell is only a comma."""
    return next((mark for mark in SEPARATORS if mark in line and key in _names(line, mark)), _NO_SEPARATOR)


def _columns(name: object, header: list[str], fields: Collection[str]) -> list[str]:
    """Other columns, such as notes, are ignored unless they look like a slip."""
    columns = list(map(_heading, header))
    for column in columns:
        if column in fields and columns.count(column) > 1:
            raise InputError(f"{name} has two columns headed {column!r}.")
        if (likely := difflib.get_close_matches(column, fields, 1, 0.8)) and likely[0] not in columns:
            raise InputError(f"{name} has a column {column!r}. Did you mean {likely[0]!r}?")
    return columns


def _cells(columns: list[str], row: list[str], fields: Sequence[str]) -> dict[str, str]:
    cells = [cell.strip() for cell in row]
    if any(cell for index, cell in enumerate(cells) if not any(columns[index:])):
        raise ValueError("it has more cells than the header. Put quotes around a text that holds the separator")
    values = {column: cell for column, cell in zip(columns, cells, strict=False) if column in fields and cell}
    if fields[0] not in values:
        raise ValueError(f"it has no {fields[0]}")
    return values
