"""Every setting of an adaptation. A preset is one of these as TOML."""

from typing import Any, Self

from pydantic import StrictBool, ValidationInfo, field_validator, model_validator

from podia.config import Config
from podia.models.baselines.fusion import FusionConfig
from podia.models.baselines.nada import HyperDomainNetConfig, NadaConfig
from podia.models.diffusion.ppd import PpdConfig
from podia.models.diffusion.prompts import PromptConfig
from podia.models.eg3d.finetune import FinetuneConfig
from podia.models.eg3d.inversion import InversionConfig
from podia.models.fit.config import FitConfig
from podia.tasks.cameras import CamerasConfig
from podia.tasks.datid import DatidConfig
from podia.tasks.evaluate import EvaluateConfig
from podia.tasks.export import ExportConfig
from podia.tasks.instance import InstanceConfig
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
    clip: str
    second_clip: str = ""
    """HyperDomainNet adds its loss to the first one's."""
    filter_clip: str = ""
    """For DATID-3D's filter. By default `clip`."""
    features: str
    """For diversity and the kernel distance."""
    perceptual: str = ""
    """For the fast recipe, StyleGANFusion and inversion. By default `features`."""
    pose: str = ""
    """For the pose estimate. By default `features`."""
    judge: str = ""
    """Of the mini world's species and poses. With it, evaluation adds the exact measures."""


class Recipe(Config):
    needs_gpu: bool = False
    needs_dataset: bool = False
    method: str = "podia"
    fast: StrictBool = False
    """Fine-tune by podia's own short recipe, and not the paper's. `finetune` then has that recipe's settings."""
    dataset: str = ""
    """Pictures to fine-tune on in place of synthesized targets."""
    deliver: bool = True
    """Run `export` and `report`."""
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
    cameras: CamerasConfig = CamerasConfig()
    finetune: FinetuneConfig | FitConfig = FinetuneConfig()
    export: ExportConfig = ExportConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    instance: InstanceConfig = InstanceConfig()
    invert: InversionConfig = InversionConfig()
    datid3d: DatidConfig = DatidConfig()
    nada: NadaConfig = NadaConfig()
    hyperdomainnet: HyperDomainNetConfig = HyperDomainNetConfig()
    styleganfusion: FusionConfig = FusionConfig()

    @property
    def translation(self) -> tuple[str, SynthesizeConfig]:
        """The table that decides this method's targets, and its name."""
        if self.method == "datid3d":
            return "datid3d.synthesize", self.datid3d.synthesize
        return "synthesize", self.synthesize

    @field_validator("finetune", mode="before")
    @classmethod
    def _follows_the_recipe(cls, table: Any, info: ValidationInfo) -> FinetuneConfig | FitConfig:
        return (FitConfig if info.data.get("fast") else FinetuneConfig).model_validate(table)

    @model_validator(mode="after")
    def _has_enough_sources(self) -> Self:
        counts = {"pairs": self.pairs.count, self.translation[0]: self.translation[1].count}
        for name, count in (counts | ({"instance": self.instance.count} if self.instance.pick else {})).items():
            if count > self.render.count:
                raise ValueError(
                    f"{name}.count is {count}, but render.count is only {self.render.count}. Raise that too"
                )
        return self
