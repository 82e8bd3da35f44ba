"""From a setting that names a model to its files on this machine."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from podia.errors import InputError
from podia.models.diffusion.folders import DEPTH_GUIDED_PARTS, GENERAL_PARTS
from podia.models.encoders import ENCODER_PARTS, Clip, encoder_class
from podia.models.mini.judge import Judge
from podia.presets import FOLDER
from podia.storage import sources
from podia.tasks.references import Model

DIFFUSION = {"general": GENERAL_PARTS, "depth_guided": DEPTH_GUIDED_PARTS}
ENCODERS = ("clip", "second_clip", "filter_clip", "features", "perceptual", "pose", "encoder")
PARTS = DIFFUSION | dict.fromkeys(ENCODERS, ENCODER_PARTS)


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{setting}: {error}") from error


def fetch_model(role: str, location: str, licences: Mapping[str, str], download: bool = True) -> Model:
    """For an encoder, "mini" is mini's CLIP on any machine."""
    actual = str(FOLDER / "mini" / "clip") if location == "mini" and role in ENCODERS else location
    pinned, parts = sources.pinned_digest(actual), PARTS.get(role)
    with blaming(f"models.{role}"):
        path = sources.fetch(actual, parts) if download or not pinned else Path()
        if download and role in ENCODERS and encoder_class(path) is not Clip and "clip" in role:
            raise InputError(f"{path} is not a CLIP.")
        if role == "judge":
            Judge.load(path)
    stated = tuple(licence for mark, licence in licences.items() if mark in actual.replace(os.sep, "/"))
    digest = pinned or sources.digest(path, parts)
    return Model(
        path=path, digest=digest, location=location, parts=parts, licences=stated or (f"models.{role}: not stated",)
    )
