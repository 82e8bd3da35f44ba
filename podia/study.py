"""`podia.votes`: the user study's result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podia.errors import InputError
from podia.places import Place
from podia.storage.votes import average_votes


def votes(key: Place, files: Sequence[Place]) -> list[dict[str, Any]]:
    """Each method's mean scores in the user study, from its key and the filled-in copies of its votes.csv."""
    if not files:
        raise InputError("Give at least one file of votes after the key.")
    return average_votes(Path(key), [Path(file) for file in files])
