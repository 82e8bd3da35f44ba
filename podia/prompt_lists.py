"""Lists of prompts: a text file with one a line, or a table as a spreadsheet saves it."""

import csv
import difflib
import io
import re
from pathlib import Path

from prefect.client.schemas.schedules import CronSchedule
from pydantic import ValidationError, field_validator

from podia.config import Config, Seed
from podia.errors import InputError

MAX_BYTES = 2**22
MAX_PROMPTS = 10_000
SEPARATORS = ",;\t"
_NO_SEPARATOR = "\x1f"


class Entry(Config):
    prompt: str
    subclasses: tuple[str, ...] = ()
    seed: Seed | None = None
    cron: str | None = None

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            return CronSchedule(cron=cron).cron
        except ValueError:
            raise ValueError("it is not a schedule such as 0 2 * * *") from None


def read_prompt_list(path: Path) -> list[Entry]:
    lines = _read_lines(path)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    header = next((index for index in range(len(lines)) if _is_header(lines, index, is_table)), None)
    if header is not None:
        entries = _read_table(path, lines, header)
    elif is_table:
        raise InputError(f"{path} has no column headed 'prompt'.")
    else:
        entries = [Entry(prompt=line.strip()) for line in lines if line.strip()]
    if not 0 < len(entries) <= MAX_PROMPTS:
        raise InputError(f"{path} has {len(entries):,} prompts, but a list needs from 1 to {MAX_PROMPTS:,}.")
    return entries


def _read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a list of prompts.")
        return io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as plain text in UTF-8.") from error


def _names(line: str, separator: str) -> list[str]:
    return [cell.strip().strip('"').strip().lower() for cell in line.split(separator)]


def _separator(line: str) -> str:
    """What divides a header's cells. With one column there is none, so a comma in a prompt is only a comma."""
    return next((mark for mark in SEPARATORS if mark in line and "prompt" in _names(line, mark)), _NO_SEPARATOR)


def _is_header(lines: list[str], index: int, is_table: bool) -> bool:
    """In a text file "prompt" could be one more word, unless it comes first and alone or beside another column."""
    if "prompt" not in (names := _names(lines[index], _separator(lines[index]))):
        return False
    comes_first = names == ["prompt"] and not any(map(str.strip, lines[:index]))
    return is_table or comes_first or len(Entry.model_fields.keys() & names) > 1


def _read_table(path: Path, lines: list[str], start: int) -> list[Entry]:
    reader = csv.reader(lines[start:], delimiter=_separator(lines[start]), skipinitialspace=True, strict=True)
    try:
        columns = _columns(path, next(reader))
        return [_entry(columns, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (csv.Error, ValueError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            cause = f"{fault['loc'][0]} cannot be {fault['input']!r}: {fault['msg'].removeprefix('Value error, ')}"
        raise InputError(f"{path}, line {start + reader.line_num}: {cause}.") from error


def _columns(path: Path, header: list[str]) -> list[str]:
    """Other columns, such as notes, are ignored unless they look like a slip."""
    names = [cell.strip().lower() for cell in header]
    for name in names:
        if name in Entry.model_fields and names.count(name) > 1:
            raise InputError(f"{path} has two columns headed {name!r}.")
        if (likely := difflib.get_close_matches(name, Entry.model_fields, 1, 0.8)) and likely[0] not in names:
            raise InputError(f"{path} has a column {name!r}. Did you mean {likely[0]!r}?")
    return names


def _entry(columns: list[str], cells: list[str]) -> Entry:
    if any(cell for index, cell in enumerate(cells) if not any(columns[index:])):
        raise ValueError("it has more cells than the header. Put quotes around a prompt that holds the separator")
    values = {name: cell for name, cell in zip(columns, cells, strict=False) if name in Entry.model_fields and cell}
    if "prompt" not in values:
        raise ValueError("it has no prompt")
    listed = values.get("subclasses", "")
    kinds = re.split(r"[;|\n]" if re.search(r"[;|\n]", listed) else ",", listed)
    return Entry.model_validate(values | {"subclasses": [kind.strip() for kind in kinds if kind.strip()]})
