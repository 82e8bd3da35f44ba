"""Entries on any fsspec URL: a folder of files named by their digest, and a manifest that is written last."""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from podia.errors import InputError, PodiaError
from podia.storage.background import in_threads
from podia.storage.keys import key_of, sha256_of
from podia.storage.manifest import FORMAT, File, Manifest, Spec

MANIFEST = "manifest.json"
ALWAYS_READ_BELOW = 2**20  # bytes, which cost no more to read than to ask about
_CHANGE_MARKS = ("ETag", "etag", "mtime", "created")  # what one file system or another changes at every write


class Store:
    def __init__(self, url: str) -> None:
        try:
            # Cached listings would hide what other processes write.
            self.fs, self.root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise InputError(f"Cannot open the store {url}: {error}") from error
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def uri(self, path: str = "") -> str:
        """Where a path in the store is, as a user would open it."""
        return self._locate(path) if self.is_local else str(self.fs.unstrip_protocol(self._locate(path)))

    def _locate(self, path: str) -> str:
        return f"{self.root.rstrip('/')}/{path}".rstrip("/")

    def require_writable(self) -> None:
        probe = self._locate(f".probe-{uuid.uuid4().hex}")
        try:
            # Making the folders would also create a mistyped bucket.
            if (bucket := self.root.partition("/")[0]) and not self.fs.exists(bucket):
                raise FileNotFoundError(f"there is no bucket {bucket!r}")
            self.fs.makedirs(self.root, exist_ok=True)
            self.fs.pipe_file(probe, b"")
            self.fs.rm_file(probe)
        except OSError as error:
            raise InputError(
                f"Cannot write to the store {self.uri()}: {error}. Choose another with --store."
            ) from error

    def manifest(self, address: str) -> Manifest | None:
        """The manifest at an address, without a look at its files. A damaged one counts as none."""
        try:
            record = json.loads(self.fs.cat_file(self._locate(f"{address}/{MANIFEST}")))
            if record["format"] > FORMAT:
                raise InputError(f"{self.uri(address)} has store format {record['format']}, which needs a newer podia.")
            return Manifest.model_validate(record)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def find(self, spec: Spec) -> Manifest | None:
        """The finished entry for `spec`, if every file of it is whole."""
        manifest = self.manifest(spec.address)
        if manifest and manifest.spec == spec and all(in_threads(self.is_whole, manifest.files.values())):
            return manifest
        return None

    def is_whole(self, file: File) -> bool:
        """A large, untouched file is not read: the shared stages hold gigabytes that a prompt never needs."""
        try:
            if file.size >= ALWAYS_READ_BELOW and file.stamp and file.stamp == self._stamp(file.path):
                return True
            with self.fs.open(self._locate(file.path), "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256
        except FileNotFoundError:
            return False

    def _stamp(self, path: str) -> str | None:
        record = self.fs.info(self._locate(path))
        marks = [str(record[name]) for name in _CHANGE_MARKS if record.get(name)]
        return key_of([record["size"], *marks]) if marks else None

    def upload(self, address: str, folder: Path) -> dict[str, File]:
        """Copies a folder's files into an entry. They go under their joint digest, so two attempts cannot mix."""
        names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
        digests = dict(zip(names, in_threads(lambda name: sha256_of(folder / name), names), strict=True))

        def put(name: str) -> File:
            path = f"{address}/{key_of(digests)}/{name}"
            with self._whole_or_nothing(path) as partial:
                self.fs.put_file(str(folder / name), partial)
            return File(path=path, size=(folder / name).stat().st_size, sha256=digests[name], stamp=self._stamp(path))

        return dict(zip(names, in_threads(put, names), strict=True))

    @contextmanager
    def _whole_or_nothing(self, path: str) -> Iterator[str]:
        """Yields a name to write to, and then moves it to `path`."""
        parent = self._locate(path).rpartition("/")[0]
        partial = f"{parent}/.partial-{uuid.uuid4().hex}"
        self.fs.makedirs(parent, exist_ok=True)
        yield partial
        self.fs.mv(partial, self._locate(path))

    def publish(self, manifest: Manifest, replace: bool = False) -> Manifest:
        """Makes an entry count, and returns it: ours, or that of another attempt that finished first."""
        path = f"{manifest.spec.address}/{MANIFEST}"
        text = manifest.model_dump_json(indent=1, exclude_none=True).encode()
        if not replace:
            self.fs.makedirs(self._locate(manifest.spec.address), exist_ok=True)
            with suppress(FileExistsError):
                self.fs.pipe_file(self._locate(path), text, mode="create")
                return manifest
            if winner := self.find(manifest.spec):
                return winner
        with self._whole_or_nothing(path) as partial:
            self.fs.pipe_file(partial, text)
        return manifest

    def save(self, spec: Spec, folder: Path, replace: bool = False, **details: Any) -> Manifest:
        """Uploads a folder and publishes it as the entry for `spec`."""
        return self.publish(Manifest(spec=spec, files=self.upload(spec.address, folder), **details), replace)

    def read(self, file: File) -> bytes:
        data: bytes = self.fs.cat_file(self._locate(file.path))
        self._require_digest(file, hashlib.sha256(data).hexdigest())
        return data

    def download(self, files: Mapping[str, File], folder: Path) -> None:
        """Copies files into a local folder, each under its name."""

        def get(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            digest = hashlib.sha256()
            with self.fs.open(self._locate(files[name].path), "rb") as source, (folder / name).open("wb") as target:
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

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm(self._locate(path), recursive=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="podia-") as name:
        yield Path(name)
