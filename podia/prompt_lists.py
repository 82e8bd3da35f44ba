"""Lists of prompts: a text file with one a line, or a table as a spreadsheet saves it."""

import re
from pathlib import Path

from prefect.client.schemas.schedules import CronSchedule
from pydantic import field_validator

from podia.config import Config, Seed
from podia.errors import InputError
from podia.storage.tables import headings, read_file, read_table, text_lines

MAX_BYTES = 2**22
MAX_PROMPTS = 10_000
# What comes along when a list is pasted from a chat or from notes.
_FENCE = re.compile(r"^```\w*$")
_MARK = re.compile(r"^(#(\s.*)?$|([-*•]|[0-9]+[.)])\s+)")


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
    lines = [_FENCE.sub("", line) for line in text_lines(read_file(path, MAX_BYTES), path)]
    header = next((index for index in range(len(lines)) if _is_sure_header(lines, index)), None)
    if (is_table := path.suffix.lower() in (".csv", ".tsv")) or header is not None:
        entries = read_table(lines, path, list(Entry.model_fields), _entry, None if is_table else header)
    else:
        entries = [Entry(prompt=prompt) for line in lines if (prompt := _MARK.sub("", line.strip()))]
    if not 0 < len(entries) <= MAX_PROMPTS:
        raise InputError(f"{path} has {len(entries):,} prompts, but a list needs from 1 to {MAX_PROMPTS:,}.")
    return entries


def _is_sure_header(lines: list[str], index: int) -> bool:
    """In a text file "prompt" could be one more word, unless it comes first and alone or beside another column."""
    names = headings(lines[index], "prompt")
    is_first_and_alone = names == ["prompt"] and not any(map(str.strip, lines[:index]))
    return is_first_and_alone or len(Entry.model_fields.keys() & names) > 1


def _entry(values: dict[str, str]) -> Entry:
    listed = values.get("subclasses", "")
    kinds = re.split(r"[;|\n]" if re.search(r"[;|\n]", listed) else ",", listed)
    return Entry.model_validate(values | {"subclasses": [kind.strip() for kind in kinds if kind.strip()]})
