"""Repositories and files on the Hugging Face hub."""

import fnmatch
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import errors

from podia.errors import InputError

Parts = Mapping[str, bool]  # the subfolders to take from a repository, and whether each holds weights

REPOSITORY = re.compile(r"(?:hf://)?(?P<repository>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?")
_FILE = re.compile(REPOSITORY.pattern + r"/(?P<file>.+)")
TROUBLES = (
    (errors.GatedRepoError, "it is gated. Accept its terms on the hub, and log in with `hf auth login`."),
    (
        errors.RepositoryNotFoundError,
        "there is no such path here, and on the hub it is private, withdrawn or mistyped. Name a mirror or a folder.",
    ),
    (errors.RevisionNotFoundError, "the repository has no such revision. Correct it, or leave it out."),
    (errors.OfflineModeIsEnabled, "it has not been downloaded, and HF_HUB_OFFLINE is set. Unset that for one run."),
    (errors.LocalEntryNotFoundError, "the hub does not answer. Check the network, or name a folder that holds it."),
)


@dataclass
class HubModel:
    """One file, or else some parts of a repository."""

    repository: str
    revision: str
    parts: Parts
    file: str = ""

    @classmethod
    def at(cls, address: str, parts: Parts | None) -> Self | None:
        if parts and (match := REPOSITORY.fullmatch(address)):
            return cls(match["repository"], match["revision"] or "main", parts)
        match = _FILE.fullmatch(address) if address.startswith("hf://") else None
        return cls(match["repository"], match["revision"] or "main", {}, match["file"]) if match else None

    @property
    def is_downloaded(self) -> bool:
        marker = self.file or posixpath.join(next(iter(self.parts)), "config.json")
        cached = hub.try_to_load_from_cache(self.repository, marker, revision=self.revision)
        return isinstance(cached, str) and all(any(Path(cached.removesuffix(marker)).glob(x)) for x in self._weights())

    def size(self) -> int:
        """Of its weights, in bytes. It raises as a download would."""
        info = hub.model_info(self.repository, revision=self.revision, timeout=10)
        listed, size = [file.rfilename for file in info.siblings or ()], 0
        for pattern in self._weights():
            if not (names := fnmatch.filter(listed, pattern)):
                raise InputError(f"it has no {pattern}")
            url = hub.hf_hub_url(self.repository, max(names, key=lambda name: ".fp16." in name), revision=self.revision)
            size += hub.get_hf_file_metadata(url).size or 0
        return size

    def download(self, bar: Any = None) -> Path:
        """Takes half-precision weights where a part has them, and never a pickled .bin. `bar` is a tqdm class."""
        if self.file:
            return Path(hub.hf_hub_download(self.repository, self.file, revision=self.revision, tqdm_class=bar))

        def take(revision: str, patterns: list[str]) -> Path:
            return Path(
                hub.snapshot_download(self.repository, revision=revision, allow_patterns=patterns, tqdm_class=bar)
            )

        small = [posixpath.join(part, pattern) for part in self.parts for pattern in ("*.json", "*.txt")]
        folder = take(self.revision, small + (halves := self._weights(".fp16")))
        if lacking := [pattern.replace("*.fp16", "*") for pattern in halves if not any(folder.glob(pattern))]:
            take(folder.name, lacking)
        return folder

    def _weights(self, variant: str = "") -> list[str]:
        patterns = [posixpath.join(part, f"*{variant}.safetensors") for part, weighty in self.parts.items() if weighty]
        return patterns or [self.file]
