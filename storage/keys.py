"""Digests of files and of settings."""

import hashlib
import json
import re
from pathlib import Path

KEY_LENGTH = 16


def key_of(value: object) -> str:
    """A short hash of canonical JSON. Anything that is not plain JSON raises, rather than hashing by accident."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]


def slug(text: str) -> str:
    """A few plain words of a text, for a file's name. It may be empty."""
    return "-".join(re.findall("[a-z0-9]{1,20}", text.lower())[:6])


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
