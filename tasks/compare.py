"""Methods side by side: one table, a figure for each prompt, and the sheets of the paper's user study (D.3)."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from podia.models.images import contact_sheet
from podia.storage.keys import slug
from podia.storage.manifest import Figures
from podia.storage.shards import encode_picture, read_shard
from podia.storage.tables import write_table
from podia.storage.votes import QUESTIONS
from podia.tasks.evaluate import SAMPLES, SHAPES
from podia.tasks.job import Job
from podia.tasks.pages import inline, write_page
from podia.tasks.references import Output
from podia.tasks.stage import stage

LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # of labels, which no spreadsheet then takes for a number or a date
FIGURE_IMAGES, STUDY_COLUMNS, CAPTION_WIDTH = 5, 10, 170

Samples = dict[str, tuple[list[Image.Image], list[Image.Image]]]  # each method's images and shapes


@stage(version=1)
def compare(job: Job, rows: list[dict[str, Any]], samples: Output) -> Figures:
    """`samples` has the evaluation of each row that has no error, under its number among those."""
    write_table(job.folder / "table.csv", rows)
    finished = [row for row in rows if not row["error"]]
    (study := job.folder / "study").mkdir()

    def pictures(row: int, name: str) -> list[Image.Image]:
        return [entry["image"] for entry in read_shard(job.store.read(samples.files[f"{row}/{name}"]))]

    key = []
    for number, prompt in enumerate(dict.fromkeys(row["prompt"] for row in finished), 1):
        own = {row["method"]: index for index, row in enumerate(finished) if row["prompt"] == prompt}
        seen = {method: (pictures(index, SAMPLES), pictures(index, SHAPES)) for method, index in own.items()}
        name, figure = f"{number}-{slug(prompt)}".rstrip("-"), _figure(seen)
        figure.save(job.folder / f"{name}.png")
        figure.thumbnail((1024, 1024))
        figure.save(job.folder / f"preview-{name}.png")
        labels = {
            _label(prompt, method, samples.files[f"{index}/{SAMPLES}"].sha256): method for method, index in own.items()
        }
        blinded = {label: labels[label] for label in sorted(labels) if labels[label] != "source"}
        _write_sheet(study / f"{name}.html", prompt, {label: seen[method] for label, method in blinded.items()})
        key += [{"label": label, "prompt": prompt, "method": method} for label, method in blinded.items()]
    write_table(job.folder / "study-key.csv", key)
    write_table(
        study / "votes.csv", [{"label": x["label"], "prompt": x["prompt"]} | dict.fromkeys(QUESTIONS) for x in key]
    )
    return {"table": rows}


def _label(*identity: str) -> str:
    """Sorting by it shuffles the methods, and the same pictures always get the same one."""
    return "".join(LETTERS[byte % len(LETTERS)] for byte in hashlib.sha256(repr(identity).encode()).digest()[:6])


def _tile(pictures: Sequence[Image.Image]) -> int:
    return min(max(pictures[0].width, 128), 256)


def _figure(seen: Samples) -> Image.Image:
    """As Figures S2 to S4: a row of images and shapes for each method."""
    lines = [[*images[:FIGURE_IMAGES], *shapes] for images, shapes in seen.values()]
    sheet = contact_sheet(lines, tile := _tile(lines[0]))
    figure = Image.new("RGB", (CAPTION_WIDTH + sheet.width, sheet.height), "white")
    figure.paste(sheet, (CAPTION_WIDTH, 0))
    for line, method in enumerate(seen):
        ImageDraw.Draw(figure).text((8, (line + 0.5) * tile), method, "black", anchor="lm", font_size=19)
    return figure


def _write_sheet(path: Path, prompt: str, seen: Samples) -> None:
    def sheet(pictures: list[Image.Image]) -> str:
        lines = [pictures[start : start + STUDY_COLUMNS] for start in range(0, len(pictures), STUDY_COLUMNS)]
        return inline(encode_picture(contact_sheet(lines, _tile(pictures)), "JPEG", quality=95), "jpeg")

    sets = [(label, sheet(images), sheet(shapes)) for label, (images, shapes) in seen.items()]
    write_page("study.html", path, prompt=prompt, questions=QUESTIONS, sets=sets)
