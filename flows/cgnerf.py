"""CG-NeRF: from pictures to a conditional 3D generator."""

from typing import Self

from prefect import flow
from pydantic import model_validator

from podia.config import Config
from podia.models.cgnerf.discriminator import Widths
from podia.models.cgnerf.generator import Architecture
from podia.models.cgnerf.training import PosePrior, TrainingConfig
from podia.tasks.cgnerf.measure import MeasureConfig, measure, measure_warmup
from podia.tasks.cgnerf.prepare import ConditionsConfig, SplitConfig, WorldConfig, conditions, split, world
from podia.tasks.cgnerf.train import cgnerf, cgnerf_fit, cgnerf_warmup
from podia.tasks.dataset import DatasetConfig, dataset
from podia.tasks.references import BatchSizes, Model, Output, Run
from podia.tasks.stage import collected

STAGES = (
    "dataset",
    "world",
    "split",
    "conditions",
    "cgnerf-fit",
    "cgnerf-warmup",
    "measure-warmup",
    "cgnerf",
    "measure",
)


class Encoders(Config):
    encoder: str
    """Of the conditions: a CLIP or, without the text condition, DINOv2 or one of timm's."""
    features: str
    judge: str = ""


class CgNerfRecipe(Config):
    """Every setting of a training. A preset is one of these as TOML."""

    needs_gpu: bool = False
    models: Encoders
    licences: dict[str, str] = {}
    batch: BatchSizes = BatchSizes()
    dataset: DatasetConfig = DatasetConfig(largest=256, skip_unreadable=True)
    world: WorldConfig = WorldConfig()
    split: SplitConfig = SplitConfig()
    conditions: ConditionsConfig = ConditionsConfig()
    generator: Architecture = Architecture()
    discriminator: Widths = Widths()
    poses: PosePrior = PosePrior()
    fit: TrainingConfig
    """Without a discriminator. It is no part of the paper, and makes a short run possible."""
    warmup: TrainingConfig
    diversify: TrainingConfig
    measure: MeasureConfig = MeasureConfig()

    @property
    def phases(self) -> list[TrainingConfig]:
        return [phase for phase in (self.fit, self.warmup, self.diversify) if phase.steps]

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if (made := self.generator.resolution) != (judged := self.discriminator.resolution):
            raise ValueError(
                f"The generator makes {made}-pixel images, but discriminator.widths suit {judged}-pixel ones"
            )
        if not self.phases or not all(phase.adversarial or phase.fit_weight for phase in self.phases):
            raise ValueError("Some phase needs steps, and each must be adversarial or have a fit_weight")
        return self


class CgNerfPlan(Config):
    name: str
    recipe: CgNerfRecipe
    run: Run
    data: Model | Output | None  # None is the mini world
    encoder: Model
    features: Model
    judge: Model | None


def stages(plan: CgNerfPlan) -> list[Output]:
    run, recipe, forms = plan.run, plan.recipe, plan.recipe.conditions
    with collected() as outputs:
        given = plan.data or world(run, recipe.world)
        pictures = dataset(run, recipe.dataset, given) if isinstance(given, Model) else given
        sets = split(run, recipe.split, pictures, "text" in forms.kinds)
        examples = (
            pictures,
            sets,
            conditions(run, forms, recipe.generator.resolution, pictures, plan.encoder),
            plan.encoder,
        )
        networks, trained = (recipe.generator, recipe.discriminator, recipe.poses, forms), None
        for train, phase, test in (
            (cgnerf_fit, recipe.fit, None),
            (cgnerf_warmup, recipe.warmup, measure_warmup),
            (cgnerf, recipe.diversify, measure),
        ):
            if phase.steps:
                trained = train(run, phase, *networks, trained, *examples)
                if test or phase is recipe.phases[-1]:
                    (test or measure)(run, recipe.measure, recipe.poses, trained, *examples, plan.features, plan.judge)
    return outputs


train_cgnerf = flow(name="cgnerf", flow_run_name="{plan.name}", persist_result=False)(stages)
