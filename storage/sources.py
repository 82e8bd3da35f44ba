"""Outside models: from a path, a URL or a hub id to local files and a digest."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec
import huggingface_hub as hub
from huggingface_hub import errors

from podia.errors import InputError
from podia.storage.keys import key_of, sha256_of

_HUB_ID = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?")
_HUB_FILE = re.compile(_HUB_ID.pattern + r"/(?P<file>.+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_READ_SUFFIXES = (".json", ".txt", ".safetensors")
_HUB_TROUBLES = (
    (errors.GatedRepoError, "it is gated. Accept its terms on the hub, and log in with `hf auth login`."),
    (
        errors.RepositoryNotFoundError,
        "there is no such path here, and on the hub it is private, withdrawn or mistyped. Name a mirror or a folder.",
    ),
    (errors.RevisionNotFoundError, "the repository has no such revision. Correct it, or leave it out."),
    (errors.OfflineModeIsEnabled, "it has not been downloaded, and HF_HUB_OFFLINE is set. Unset that for one run."),
)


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


def is_remote(location: str, parts: Mapping[str, bool] | None = None) -> bool:
    address, _ = _split(location)
    return not (address and Path(address).expanduser().exists()) and bool(
        "://" in address or _repository(address, parts)
    )


def availability(location: str, parts: Mapping[str, bool] | None = None) -> str:
    """Says that a remote location has been downloaded, or could be. It raises as a download would."""
    address, _ = _split(location)
    with _explaining(address):
        if not (match := _repository(address, parts) or _hub_file(address)):
            fs, path = fsspec.url_to_fs(address, use_listings_cache=False)
            return f"{fs.info(path)['type']} found"
        repository, revision = match["repo"], match["revision"] or "main"
        wanted = [_weights_in(part) for part, has_weights in parts.items() if has_weights] if parts else [match["file"]]
        marker = posixpath.join(next(iter(parts)), "config.json") if parts else match["file"]
        cached = hub.try_to_load_from_cache(repository, marker, revision=revision)
        if isinstance(cached, str) and all(any(Path(cached.removesuffix(marker)).glob(name)) for name in wanted):
            return "downloaded"
        listed = [file.rfilename for file in hub.model_info(repository, revision=revision, timeout=10).siblings or ()]
        size = 0
        for pattern in wanted:
            if not (names := fnmatch.filter(listed, pattern)):
                raise InputError(f"it has no {pattern}")
            url = hub.hf_hub_url(repository, max(names, key=lambda name: ".fp16." in name), revision=revision)
            size += hub.get_hf_file_metadata(url).size or 0
        return f"to be downloaded: {size / 1e9:.1f} GB"


def _repository(address: str, parts: Mapping[str, bool] | None) -> re.Match[str] | None:
    return _HUB_ID.fullmatch(address) if parts else None


def _hub_file(address: str) -> re.Match[str] | None:
    return _HUB_FILE.fullmatch(address) if address.startswith("hf://") else None


def _weights_in(part: str, variant: str = "") -> str:
    return posixpath.join(part, f"*{variant}.safetensors")


@contextmanager
def _explaining(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system and HTTP client has errors of its own
        causes = (error, error.__cause__)
        cause = next((words for kind, words in _HUB_TROUBLES if any(isinstance(x, kind) for x in causes)), None)
        if not cause:
            said = str(error).strip().partition("\n")[0] or repr(error)
            cause = "not found" if type(error) is FileNotFoundError else said
        raise InputError(without_secrets(f"Cannot get {address}: {cause}")) from None


def _download(address: str, parts: Mapping[str, bool] | None, sha256: str) -> Path:
    if not is_remote(address, parts):
        raise InputError(f"There is no file or folder {address!r}.")
    with _explaining(address):
        if parts and (repository := _repository(address, parts)):
            return _hub_folder(repository["repo"], repository["revision"], parts)
        if file := _hub_file(address):
            return Path(hub.hf_hub_download(file["repo"], file["file"], revision=file["revision"]))
        return _url(address, sha256)


def _hub_folder(repository: str, revision: str | None, parts: Mapping[str, bool]) -> Path:
    """Takes half-precision weights where a part has them, and never a pickled .bin."""
    patterns = [
        posixpath.join(part, f"*{ending}") for part in parts for ending in (".json", ".txt", ".fp16.safetensors")
    ]
    folder = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    weighty = [part for part, has_weights in parts.items() if has_weights]
    if lacking := [_weights_in(part) for part in weighty if not any(folder.glob(_weights_in(part, ".fp16")))]:
        hub.snapshot_download(repository, revision=folder.name, allow_patterns=lacking)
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
