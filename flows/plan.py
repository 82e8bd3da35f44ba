"""All that a flow needs, once a request has been checked."""

from pathlib import Path

from podia.config import Config
from podia.flows.recipe import Recipe
from podia.flows.request import Request
from podia.tasks.references import Model, Output, Run


def stand_in(role: str) -> Model:
    """Takes the place of a model that has not been fetched."""
    return Model(path=Path(), digest="", location=role)


class Models(Config):
    """Only those that the method uses are fetched."""

    source: Model = stand_in("source")
    other: Model = stand_in("other")
    discriminator: Model = stand_in("discriminator")
    general: Model = stand_in("general")
    depth_guided: Model = stand_in("depth_guided")
    clip: Model = stand_in("clip")
    second_clip: Model | None = stand_in("second_clip")
    filter_clip: Model = stand_in("filter_clip")
    features: Model = stand_in("features")
    perceptual: Model = stand_in("perceptual")
    pose: Model = stand_in("pose")
    judge: Model | None = stand_in("judge")


class Plan(Config):
    request: Request
    texts: list[str]
    recipe: Recipe
    run: Run
    models: Models = Models()
    dataset: Model | Output = Output(name="dataset", status="pending")
    finds_cameras: bool = False

    @property
    def inputs(self) -> list[Model | Output | None]:
        return [self.dataset, *dict(self.models).values()]
