"""Folders and zips of pictures, with EG3D's dataset.json for cameras and either common way of captioning."""

import json
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL.Image import Image
from pydantic import BaseModel, FiniteFloat, ValidationError

from podia.errors import InputError
from podia.storage import photos
from podia.storage.background import in_threads
from podia.storage.keys import key_of, sha256_of
from podia.storage.shards import Row, encode_picture
from podia.storage.tables import read_file, read_table, text_lines

MAX_PICTURES = 100_000
MAX_CAPTION_BYTES = 2**20
LABELS, METADATA = "dataset.json", "metadata.csv"
BY_FOLDER = "folder"  # as the name of a group column


class _Labels(BaseModel):
    labels: list[tuple[str, list[FiniteFloat]]] | dict[str, list[FiniteFloat]] | None


class Collection:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.archive = None if path.is_dir() else zipfile.ZipFile(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is neither a folder nor a whole zip file: {error}.") from error
        inside = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        names = sorted(name for name in (self.archive.namelist() if self.archive else inside) if not _is_hidden(name))
        self.pictures = [name for name in names if name.lower().endswith(photos.SUFFIXES)]
        self.notes = {_plain(name): name for name in names if name.lower().endswith((".txt", LABELS, METADATA))}
        if not 0 < len(self.pictures) <= MAX_PICTURES:
            raise InputError(f"{path} has {len(self.pictures):,} pictures, but needs from 1 to {MAX_PICTURES:,}.")

    @property
    def digest(self) -> str:
        if self.archive:
            return sha256_of(self.path)
        names = [*self.pictures, *self.notes.values()]
        return key_of(dict(zip(names, in_threads(lambda name: sha256_of(self.path / name), names), strict=True)))

    def photo(self, name: str) -> Image:
        return photos.read_photo(self._read(name), repr(name))

    @cached_property
    def cameras(self) -> dict[str, list[float]]:
        """For every picture, or else for none."""
        found: dict[str, list[float]] = {}
        for file in self._named(LABELS):
            try:
                labels = _Labels.model_validate_json("".join(text_lines(self._read(file), file))).labels
            except ValidationError as error:
                fault = error.errors()[0]
                rows = [part for part in fault["loc"] if isinstance(part, int)]
                cause = f"see label {rows[0] + 1}" if rows else fault["msg"]
                raise InputError(
                    f'{file} in {self.path} is not {{"labels": [[name, 25 numbers], ...]}}: {cause}.'
                ) from error
            found |= {_beside(file, name): camera for name, camera in dict(labels or {}).items()}
        if found and (lacking := [name for name in self.pictures if _plain(name) not in found]):
            raise InputError(
                f"{LABELS} in {self.path} has no camera for {len(lacking)} pictures, such as {lacking[0]!r}."
            )
        return {name: found[_plain(name)] for name in self.pictures} if found else {}

    def details(self, group: str = "") -> dict[str, Row]:
        """Each picture's captions, one a line, and its value in the column `group`."""
        column, rows = "_".join(group.lower().split()), dict[str, list[dict[str, str]]]()
        for file in self._named(METADATA):
            fields = ("file_name", "text", "caption", column or "text")
            for row in read_table(text_lines(self._read(file), file), file, fields, dict):
                rows.setdefault(_beside(file, row["file_name"]), []).append(row)
        if rows and rows.keys().isdisjoint(map(_plain, self.pictures)):
            raise InputError(
                f"{METADATA} in {self.path} names none of its pictures: its first is {next(iter(rows))!r}."
            )
        return {name: self._details(name, rows.get(_plain(name), []), column) for name in self.pictures}

    def _details(self, name: str, rows: list[dict[str, str]], column: str) -> Row:
        file = self.notes.get(posixpath.splitext(_plain(name))[0] + ".txt")
        lines = text_lines(self._read(file, MAX_CAPTION_BYTES), repr(file)) if file else []
        lines += [row[field] for row in rows for field in ("text", "caption") if field in row]
        folder = posixpath.dirname(name) if column == BY_FOLDER else ""
        group = next((row[column] for row in rows if column in row), folder)
        if column and not group:
            raise InputError(f"{name!r} has no {column!r} in a {METADATA}. Give every picture one, or group by folder.")
        return {
            "name": name,
            "text": "\n".join(filter(None, (" ".join(x.split()) for x in lines))),
            "group": group.lower(),
        }

    def _named(self, ending: str) -> list[str]:
        return [name for plain, name in self.notes.items() if posixpath.basename(plain) == ending]

    def _read(self, name: str, limit: int = photos.MAX_BYTES) -> bytes:
        if not self.archive:
            return read_file(self.path / name, limit)
        if self.archive.getinfo(name).file_size > limit:
            raise InputError(f"{name!r} unpacks to more than {limit >> 20} MiB, which is the limit.")
        try:
            return self.archive.read(name)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise InputError(f"{name!r} cannot be unpacked: {error}.") from error


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part != "." for part in name.split("/"))


def _plain(name: str) -> str:
    """As a Windows or macOS disk would match it."""
    return posixpath.normpath(name.replace("\\", "/")).lower()


def _beside(file: str, name: str) -> str:
    return _plain(posixpath.join(posixpath.dirname(file), name))


def write_collection(rows: Iterable[Mapping[str, Any]], path: Path) -> int:
    """Writes EG3D's layout, as a zip if the name ends so, with each caption beside its picture. Returns the count."""
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(f"{path} already exists. Remove it, or choose another name.")
    with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        staged = Path(scratch, path.name)

        def into_folder(name: str, data: bytes) -> None:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(data)

        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(staged, "w") as archive:
                count = _write_rows(rows, archive.writestr)
        else:
            count = _write_rows(rows, into_folder)
        staged.replace(path)
    return count


def _write_rows(rows: Iterable[Mapping[str, Any]], write: Callable[[str, bytes], None]) -> int:
    labels, count = [], 0
    for count, row in enumerate(rows, 1):
        stem = f"{(count - 1) // 1000:05d}/img{count - 1:08d}"
        write(f"{stem}.png", encode_picture(row["image"], compress_level=1))
        if row.get("text"):
            write(f"{stem}.txt", row["text"].encode())
        if "camera" in row:
            labels.append([f"{stem}.png", row["camera"]])
    write(LABELS, json.dumps({"labels": labels or None}).encode())
    return count
