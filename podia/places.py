"""Folders that users name."""

import os
from pathlib import Path

from podia.errors import InputError

Place = str | Path


def local_folder(path: Place, make: bool = True) -> Path:
    if "://" in str(path):
        raise InputError(f"{path} is a URL, but results are copied only to a local folder.")
    folder = Path(path).expanduser().resolve()
    try:
        if make:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from error
    if make and not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to the folder {path}. Choose another.")
    return folder
