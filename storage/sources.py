"""Outside models: from a path, a URL or a hub id to local files and a digest."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec
from huggingface_hub import hf_hub_download, snapshot_download

from podia.errors import InputError
from podia.storage.keys import key_of, sha256_of

_HUB_ID = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?")
_HUB_FILE = re.compile(_HUB_ID.pattern + r"/(?P<file>.+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_READ_SUFFIXES = (".json", ".txt", ".safetensors")


def home() -> Path:
    return Path(os.environ.get("PODIA_HOME") or "~/.podia").expanduser()


def without_secrets(text: str) -> str:
    """Takes the user, password and query out of every URL."""
    return re.sub(r"(://[^\s?]*)\?[^\s#]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def _split(location: str) -> tuple[str, str]:
    address, _, sha256 = location.partition("#sha256=")
    return address, sha256.lower()


def pinned_digest(location: str) -> str | None:
    """The checksum or hub commit that a location states, which stands for its content without a download."""
    address, sha256 = _split(location)
    revision = match["revision"] if (match := _HUB_ID.fullmatch(address)) else None
    return sha256 or (revision if revision and _COMMIT.fullmatch(revision) else None)


def digest(path: Path, parts: Mapping[str, bool] | None = None) -> str:
    """Of a file, or of the files of a folder (or of its `parts`) that podia may read."""
    if path.is_file():
        return sha256_of(path)
    files = [
        file for part in parts or ["."] for file in sorted((path / part).glob("*")) if file.suffix in _READ_SUFFIXES
    ]
    return key_of({file.relative_to(path).as_posix(): sha256_of(file) for file in files})


def fetch(location: str, parts: Mapping[str, bool] | None = None) -> Path:
    """The local file or folder for a location, which may end in `#sha256=...`.

    `parts` names the subfolders to take from a diffusers repository, and whether each holds weights.
    """
    address, sha256 = _split(location)
    path = Path(address).expanduser()
    if not address or not path.exists():
        path = _download(address, parts, sha256)
    if sha256 and (found := digest(path, parts)) != sha256:
        raise InputError(
            f"{path} has the checksum {found}, not {sha256}. Delete it and try again, or correct the checksum."
        )
    return path.resolve()


def _download(address: str, parts: Mapping[str, bool] | None, sha256: str) -> Path:
    repository = _HUB_ID.fullmatch(address) if parts else None
    if not repository and "://" not in address:
        raise InputError(f"There is no file or folder {address!r}.")
    try:
        if repository and parts:
            return _hub_folder(repository["repo"], repository["revision"], parts)
        if address.startswith("hf://") and (file := _HUB_FILE.fullmatch(address)):
            return Path(hf_hub_download(file["repo"], file["file"], revision=file["revision"]))
        return _url(address, sha256)
    except Exception as error:  # each file system and HTTP client has errors of its own
        cause = (
            "not found" if type(error) is FileNotFoundError else str(error).strip().partition("\n")[0] or repr(error)
        )
        raise InputError(without_secrets(f"Cannot get {address}: {cause}")) from None


def _hub_folder(repository: str, revision: str | None, parts: Mapping[str, bool]) -> Path:
    """Takes half-precision weights where a part has them, and never a pickled .bin."""
    patterns = [f"{part}/*{ending}" for part in parts for ending in (".json", ".txt", ".fp16.safetensors")]
    folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    lacking = [
        part for part, has_weights in parts.items() if has_weights and not any((folder / part).glob("*.safetensors"))
    ]
    if lacking:
        snapshot_download(
            repository, revision=folder.name, allow_patterns=[f"{part}/*.safetensors" for part in lacking]
        )
    return folder


def _url(url: str, sha256: str) -> Path:
    """Downloads once for each checksum or, without one, for each state that the server reports."""
    fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    listing = {path: {}} if sha256 else {path: fs.info(path)}
    if listing[path].get("type") == "directory":
        listing = {name: info for name, info in fs.find(path, detail=True).items() if name.endswith(_READ_SUFFIXES)}
    folder = home() / "downloads" / key_of([url, sha256, repr(listing)])
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "download", "model")
            for name in listing:
                target = (staged / name.removeprefix(path).lstrip("/")).resolve()
                target.relative_to(staged.resolve())  # raises if a listed name climbs out
                target.parent.mkdir(parents=True, exist_ok=True)
                fs.get_file(name, str(target))
            staged.parent.rename(folder)
    return folder / "model"
