"""The user study's questions (supplement D.3), and the votes that come back."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from podia.errors import InputError
from podia.storage.tables import read_file, read_table, text_lines

MAX_BYTES = 2**24
QUESTIONS = {
    "images_match": "Do the images show what the text says?",
    "realism": "Are the images realistic?",
    "diversity": "Do the images differ from one another?",
    "shape_matches": "Does the 3D shape show what the text says?",
    "depth": "Has the 3D shape a strong sense of depth and detail?",
}
_SCORES = TypeAdapter(dict[str, Annotated[int, Field(ge=1, le=5)]])


def average_votes(key: Path, files: Sequence[Path]) -> list[dict[str, Any]]:
    """Each method's mean score for each question, over all prompts. An empty cell is no vote."""
    methods = dict(_rows(key, ["label", "method"], lambda cells: (cells["label"].upper(), cells.get("method"))))
    if not all(methods.values()):
        raise InputError(f"{key} does not give each label's method. The key is the study-key.csv that compare wrote.")
    scores: dict[str, dict[str, list[int]]] = {method: {} for method in sorted(methods.values())}

    def count(cells: dict[str, str]) -> int:
        if (label := cells.pop("label").upper()) not in methods:
            raise ValueError(f"the label {label!r} is not in {key}")
        for question, score in _SCORES.validate_python(cells).items():
            scores[methods[label]].setdefault(question, []).append(score)
        return len(cells)

    for file in dict.fromkeys(file.resolve() for file in files):
        if not sum(_rows(file, ["label", *QUESTIONS], count)):
            raise InputError(f"{file} holds no votes under the columns {', '.join(QUESTIONS)}.")
    return [
        {"method": method, "votes": sum(map(len, given.values()))}
        | {question: round(fmean(given[question]), 3) if question in given else None for question in QUESTIONS}
        for method, given in scores.items()
    ]


def _rows(path: Path, fields: list[str], convert: Any) -> list[Any]:
    return read_table(text_lines(read_file(path, MAX_BYTES), path), path, fields, convert)
