"""Every setting of an adaptation. A preset is one of these as TOML."""

from typing import Self

from pydantic import model_validator

from podia.config import Config
from podia.models.diffusion.ppd import PpdConfig
from podia.models.diffusion.prompts import PromptConfig
from podia.models.eg3d.finetune import FinetuneConfig
from podia.tasks.export import ExportConfig
from podia.tasks.pairs import PairsConfig
from podia.tasks.references import BatchSizes, Scale
from podia.tasks.render import RenderConfig
from podia.tasks.synthesize import SynthesizeConfig


class Locations(Config):
    """Each is a path, a URL or a hub id."""

    source: str
    other: str
    """The generator of the other domain, for PPD's pairs."""
    discriminator: str = ""
    """By default the source's own."""
    general: str
    depth_guided: str


class Recipe(Config):
    needs_gpu: bool = False
    models: Locations
    licences: dict[str, str] = {}
    """A model whose location holds a key is under that licence, and so is whatever is made with it."""
    prompts: PromptConfig = PromptConfig()
    batch: BatchSizes = BatchSizes()
    scale: Scale = Scale()
    render: RenderConfig = RenderConfig()
    pairs: PairsConfig
    ppd: PpdConfig = PpdConfig()
    synthesize: SynthesizeConfig = SynthesizeConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    export: ExportConfig = ExportConfig()

    @model_validator(mode="after")
    def _has_enough_sources(self) -> Self:
        for name, count in (("pairs", self.pairs.count), ("synthesize", self.synthesize.count)):
            if count > self.render.count:
                raise ValueError(
                    f"{name}.count is {count}, but render.count is only {self.render.count}. Raise that too"
                )
        return self
