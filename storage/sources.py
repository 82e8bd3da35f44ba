"""Outside models: from a path, a URL or a hub id to local files and a digest."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
from filelock import FileLock
from fsspec.callbacks import TqdmCallback
from tqdm import tqdm

from podia.errors import InputError
from podia.storage.hub import REPOSITORY, TROUBLES, HubModel, Parts
from podia.storage.keys import key_of, sha256_of
from podia.storage.manifest import MANIFEST, Manifest

STALL_SECONDS = 120
_COMMIT = re.compile(r"[0-9a-f]{40}")
_READ_SUFFIXES = (".json", ".txt", ".safetensors")


def home() -> Path:
    return Path(os.environ.get("PODIA_HOME") or "~/.podia").expanduser()


def without_secrets(text: str) -> str:
    """Takes the user, password and query out of every URL."""
    return re.sub(r"(://[^\s?]*)\?[^\s#]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def from_anywhere(location: str) -> str:
    """The location, fit to be saved: a path becomes absolute, and a URL loses its credentials."""
    return str(Path(location).expanduser().resolve()) if _is_here(location) else without_secrets(location)


def pinned_digest(location: str) -> str | None:
    """The checksum or hub commit that a location states, which stands for its content without a download."""
    address, sha256 = _split(location)
    revision = match["revision"] if (match := REPOSITORY.fullmatch(address)) else None
    return sha256 or (revision if revision and _COMMIT.fullmatch(revision) else None)


def digest(path: Path, parts: Parts | None = None) -> str:
    """Of a file, or of the files of a folder (or of its `parts`) that podia may read."""
    if path.is_file():
        return sha256_of(path)
    files = [
        file for part in parts or ["."] for file in sorted((path / part).glob("*")) if file.suffix in _READ_SUFFIXES
    ]
    return key_of({file.relative_to(path).as_posix(): sha256_of(file) for file in files})


def fetch(location: str, parts: Parts | None = None) -> Path:
    """The local file or folder for a location, which may end in `#sha256=...`."""
    address, sha256 = _split(location)
    path = _files_in(Path(address).expanduser() if _is_here(address) else _download(address, parts, sha256))
    if sha256 and (found := digest(path, parts)) != sha256:
        raise InputError(
            f"{path} has the checksum {found}, not {sha256}. Delete it and try again, or correct the checksum."
        )
    return path.resolve()


def is_remote(location: str, parts: Parts | None = None) -> bool:
    address, _ = _split(location)
    return not _is_here(address) and bool("://" in address or HubModel.at(address, parts))


def availability(location: str, parts: Parts | None = None) -> str:
    """Says that a remote location has been downloaded, or could be. It raises as a download would."""
    address, _ = _split(location)
    with _explaining(address):
        if model := HubModel.at(address, parts):
            return "downloaded" if model.is_downloaded else f"to be downloaded: {model.size() / 1e9:.1f} GB"
        fs, path = _open(address)
        return f"{fs.info(path)['type']} found"


def _split(location: str) -> tuple[str, str]:
    address, _, sha256 = location.partition("#sha256=")
    return address, sha256.lower()


def _is_here(address: str) -> bool:
    return bool(address) and os.path.exists(Path(address).expanduser())  # noqa: PTH110  (Path's raises on a long URL)


def _files_in(path: Path) -> Path:
    """A stage's address, as the UI and `podia runs` give it, stands for the folder that its manifest names."""
    with suppress(OSError, ValueError, StopIteration):
        name, file = next(iter(Manifest.model_validate_json((path / MANIFEST).read_bytes()).files.items()))
        return path / PurePosixPath(file.path.removesuffix(name)).name
    return path


@contextmanager
def _explaining(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system and HTTP client has errors of its own
        causes = (error, error.__cause__)
        cause = next((words for kind, words in TROUBLES if any(isinstance(x, kind) for x in causes)), None)
        if not cause:
            said = str(error).strip().partition("\n")[0] or repr(error)
            cause = "not found" if type(error) is FileNotFoundError else said
        raise InputError(without_secrets(f"Cannot get {address}: {cause}")) from None


def _download(address: str, parts: Parts | None, sha256: str) -> Path:
    if not is_remote(address, parts):
        raise InputError(f"There is no file or folder {address!r}.")
    with _explaining(address):
        if not (model := HubModel.at(address, parts)):
            return _url(address, sha256)
        if model.is_downloaded:
            return model.download()
        _announce(address)
        return model.download(tqdm if sys.stderr.isatty() else None)


def _announce(address: str) -> None:
    logging.getLogger("podia").info("Downloading %s", without_secrets(address))


def _open(url: str) -> tuple[Any, str]:
    options = {}
    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        # aiohttp would ignore the user's proxy, and give up on any download after five minutes.
        timeout = ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
        options["client_kwargs"] = {"trust_env": True, "timeout": timeout}
    fs, path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
    return fs, path


def _listing(fs: Any, path: str) -> dict[str, Any]:
    if (info := fs.info(path))["type"] != "directory":
        return {path: info}
    return {name: info for name, info in fs.find(path, detail=True).items() if name.endswith(_READ_SUFFIXES)}


def _url(url: str, sha256: str) -> Path:
    """Downloads once for each checksum or, without one, for each state that the server reports."""
    fs, path = _open(url)
    folder = home() / "downloads" / key_of([url, sha256, repr({path: {}} if sha256 else _listing(fs, path))])
    if not folder.exists():
        _announce(url)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # the run that this one waited for may have brought it
                _copy(fs, path, folder)
    return folder / "model"


def _copy(fs: Any, path: str, folder: Path) -> None:
    with TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "download", "model").resolve()
        for name in _listing(fs, path):
            target = (staged / name.removeprefix(path).lstrip("/")).resolve()
            target.relative_to(staged)  # raises if a listed name climbs out
            target.parent.mkdir(parents=True, exist_ok=True)
            with TqdmCallback({"unit": "B", "unit_scale": True, "leave": False, "disable": None}, tqdm_cls=tqdm) as bar:
                fs.get_file(name, str(target), callback=bar)
        if not staged.exists():
            raise InputError(f"it holds no {', '.join(_READ_SUFFIXES)} files")
        staged.parent.rename(folder)
