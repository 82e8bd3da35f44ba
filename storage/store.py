"""Entries on any fsspec URL: a folder of files named by their digest, and a manifest that is written last."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from podia.errors import InputError, PodiaError
from podia.storage.background import in_threads
from podia.storage.keys import key_of, sha256_of
from podia.storage.manifest import FORMAT, MANIFEST, File, Manifest, Spec
from podia.storage.retry import patient
from podia.storage.sources import home, without_secrets

Record = TypeVar("Record", bound=BaseModel)
RUNS = "runs"
ALWAYS_READ_BELOW = 2**20  # bytes, which cost no more to read than to ask about
_CHANGE_MARKS = ("ETag", "etag", "mtime", "created")  # what one file system or another changes at every write


class Store:
    def __init__(self, url: str) -> None:
        try:
            # Cached listings would hide what other processes write.
            self.fs, self.root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise InputError(without_secrets(f"Cannot open the store {url}: {error}")) from error
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.bucket = "" if self.is_local else self.root.partition("/")[0]  # other roots start with a slash

    def uri(self, path: str = "") -> str:
        """Where a path in the store is, as a user would open it."""
        return self.locate(path) if self.is_local else str(self.fs.unstrip_protocol(self.locate(path)))

    def locate(self, path: str) -> str:
        return f"{self.root.rstrip('/')}/{path}".rstrip("/")

    def require_readable(self) -> None:
        """At once, where `patient` would take a wrong address or missing credentials for an outage."""
        with self._refusing("read"), suppress(FileNotFoundError):
            self.fs.ls(self.locate(RUNS))

    def require_writable(self) -> None:
        probe = self.locate(f".probe-{uuid.uuid4().hex}")
        with self._refusing("write to"):
            self._make_folder(self.root)
            self.fs.pipe_file(probe, b"")
            self.fs.rm_file(probe)

    @contextmanager
    def _refusing(self, verb: str) -> Iterator[None]:
        try:
            with suppress(PermissionError):  # credentials may reach only the store's own part of a bucket
                if self.bucket:
                    self.fs.info(self.bucket)
            yield
        except Exception as error:  # each file system has errors of its own
            missing = self.bucket and isinstance(error, FileNotFoundError)
            cause = f"there is no bucket {self.bucket!r}" if missing else without_secrets(str(error).rstrip("."))
            raise InputError(f"Cannot {verb} the store {self.uri()}: {cause}. Check --store and its access.") from error

    def _make_folder(self, folder: str) -> None:
        """A bucket has none, and asking for one would create a mistyped bucket."""
        if not self.bucket:
            self.fs.makedirs(folder, exist_ok=True)

    def manifest(self, address: str) -> Manifest | None:
        """The manifest at an address, without a look at its files."""
        return self.record(f"{address}/{MANIFEST}", Manifest)

    @patient
    def record(self, path: str, kind: type[Record]) -> Record | None:
        """A small JSON file. A damaged one counts as none."""
        try:
            record = json.loads(self.fs.cat_file(self.locate(path)))
            if "format" in kind.model_fields and record["format"] > FORMAT:
                raise InputError(f"{self.uri(path)} has store format {record['format']}, which needs a newer podia.")
            return kind.model_validate(record)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None

    @patient
    def write_record(self, path: str, record: BaseModel) -> None:
        with self._whole_or_nothing(path) as partial:
            self.fs.pipe_file(partial, _as_json(record))

    @patient
    def children(self, folder: str) -> list[str]:
        """Paths from the store's root, but for those still being written."""
        try:
            names = [path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(self.locate(folder), detail=False)]
        except FileNotFoundError:
            return []
        return [f"{folder}/{name}" for name in sorted(names) if not name.startswith(".")]

    @patient
    def sizes(self) -> dict[str, int]:
        """Of every file, by its path from the store's root."""
        found = self.fs.find(self.locate(""), detail=True)
        return {path.removeprefix(self.locate("")).lstrip("/"): info["size"] for path, info in found.items()}

    @patient
    def modified(self, path: str) -> datetime:
        when: datetime = self.fs.modified(self.locate(path))
        return when.astimezone(UTC)

    def find(self, spec: Spec) -> Manifest | None:
        """The finished entry for `spec`, if every file of it is whole."""
        manifest = self.manifest(spec.address)
        if manifest and manifest.spec == spec and all(in_threads(self.is_whole, manifest.files.values())):
            return manifest
        return None

    @patient
    def is_whole(self, file: File) -> bool:
        """A large, untouched file is not read: the shared stages hold gigabytes that a prompt never needs."""
        try:
            if file.size >= ALWAYS_READ_BELOW and file.stamp and file.stamp == self._stamp(file.path):
                return True
            return self.sha256(file.path) == file.sha256
        except FileNotFoundError:
            return False

    def sha256(self, path: str) -> str:
        with self.fs.open(self.locate(path), "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    @patient
    def exists(self, path: str) -> bool:
        """Unlike fsspec's own, it does not take an outage for a missing file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(self.fs.info(self.locate(path)))
        return False

    def _stamp(self, path: str) -> str | None:
        record = self.fs.info(self.locate(path))
        marks = [str(record[name]) for name in _CHANGE_MARKS if record.get(name)]
        return key_of([record["size"], *marks]) if marks else None

    def upload(self, address: str, folder: Path) -> dict[str, File]:
        """Copies a folder's files into an entry. They go under their joint digest, so two attempts cannot mix."""
        names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
        digests = dict(zip(names, in_threads(lambda name: sha256_of(folder / name), names), strict=True))

        @patient
        def put(name: str) -> File:
            path = f"{address}/{key_of(digests)}/{name}"
            with self._whole_or_nothing(path) as partial:
                self.fs.put_file(str(folder / name), partial)
            return File(path=path, size=(folder / name).stat().st_size, sha256=digests[name], stamp=self._stamp(path))

        return dict(zip(names, in_threads(put, names), strict=True))

    @contextmanager
    def _whole_or_nothing(self, path: str) -> Iterator[str]:
        """Yields a name to write to, and then moves it to `path`."""
        parent = self.locate(path).rpartition("/")[0]
        partial = f"{parent}/.partial-{uuid.uuid4().hex}"
        self._make_folder(parent)
        try:
            yield partial
            self.fs.mv(partial, self.locate(path))
        except OSError:
            with suppress(OSError):  # on a full disk, this gives the room back
                self.fs.rm_file(partial)
            raise

    def publish(self, manifest: Manifest, replace: bool = False) -> Manifest:
        """Makes an entry count, and returns it: ours, or that of another attempt that finished first."""
        if not replace:
            if self._create(manifest):
                return manifest
            if winner := self.find(manifest.spec):
                return winner
        self.write_record(f"{manifest.spec.address}/{MANIFEST}", manifest)
        return manifest

    @patient
    def _create(self, manifest: Manifest) -> bool:
        self._make_folder(self.locate(manifest.spec.address))
        with suppress(FileExistsError):
            self.fs.pipe_file(self.locate(f"{manifest.spec.address}/{MANIFEST}"), _as_json(manifest), mode="create")
            return True
        return False

    def save(self, spec: Spec, folder: Path, replace: bool = False, **details: Any) -> Manifest:
        """Uploads a folder and publishes it as the entry for `spec`."""
        return self.publish(Manifest(spec=spec, files=self.upload(spec.address, folder), **details), replace)

    @patient
    def read(self, file: File) -> bytes:
        data: bytes = self.fs.cat_file(self.locate(file.path))
        self._require_digest(file, hashlib.sha256(data).hexdigest())
        return data

    def download(self, files: Mapping[str, File], folder: Path) -> None:
        """Copies files into an empty local folder, each under its name."""

        @patient
        def get(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            digest = hashlib.sha256()
            with self.fs.open(self.locate(files[name].path), "rb") as source, (folder / name).open("wb") as target:
                while block := source.read(2**24):
                    digest.update(block)
                    target.write(block)
            self._require_digest(files[name], digest.hexdigest())

        in_threads(get, files)

    def _require_digest(self, file: File, found: str) -> None:
        if found != file.sha256:
            raise PodiaError(f"{self.uri(file.path)} is damaged. Delete it, and the same command will make it again.")

    @contextmanager
    def local_copy(self, files: Mapping[str, File]) -> Iterator[Path]:
        """A temporary folder that holds these files under their names."""
        with scratch_folder() as folder:
            self.download(files, folder)
            yield folder

    @patient
    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm(self.locate(path), recursive=True)


def _as_json(record: BaseModel) -> bytes:
    return record.model_dump_json(indent=1, exclude_none=isinstance(record, Manifest)).encode()


def store_url(given: str | Path | None) -> str:
    """A URL or an absolute path."""
    store = Store(url := str(given or os.environ.get("PODIA_STORE") or home() / "store"))
    return store.uri() if store.is_local else url


def readable_store(given: str | Path | None) -> Store:
    (store := Store(store_url(given))).require_readable()
    return store


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=f"podia-{os.getpid()}-") as name:
        yield Path(name)
