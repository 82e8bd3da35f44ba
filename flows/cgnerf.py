"""CG-NeRF: from pictures to a conditional 3D generator."""

from collections.abc import Sequence
from typing import Annotated, Self

from prefect import flow
from pydantic import Field, model_validator

from podia.config import Config
from podia.errors import InputError
from podia.flows.plan import stand_in
from podia.flows.planning import make_run, require_gpu
from podia.flows.request import AnyRequest
from podia.models.cgnerf.discriminator import Widths
from podia.models.cgnerf.generator import Architecture
from podia.models.cgnerf.training import PosePrior, TrainingConfig
from podia.models.encoders import Clip, encoder_class
from podia.presets import CGNERF, read_settings, validate
from podia.presets.models import fetch_model
from podia.storage.store import Store
from podia.tasks.cgnerf.measure import MeasureConfig, measure, measure_warmup
from podia.tasks.cgnerf.prepare import ConditionsConfig, SplitConfig, WorldConfig, conditions, split, world
from podia.tasks.cgnerf.train import cgnerf, cgnerf_fit, cgnerf_warmup
from podia.tasks.dataset import DatasetConfig, dataset, locate_pictures
from podia.tasks.references import OUTLINE, BatchSizes, Model, Output, Run
from podia.tasks.stage import collected

Location = Annotated[str, Field(min_length=1)]


class Encoders(Config):
    encoder: Location
    """Of the conditions: a CLIP or, without the text condition, DINOv2 or one of timm's."""
    features: Location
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


class CgNerfRequest(AnyRequest):
    """Its prompt says where the pictures are."""

    flow = "cgnerf"


class CgNerfPlan(Config):
    request: CgNerfRequest
    recipe: CgNerfRecipe
    run: Run
    data: Model | Output | None  # None is the mini world
    encoder: Model = stand_in("encoder")
    features: Model = stand_in("features")
    judge: Model | None = None


def stages(plan: CgNerfPlan) -> list[Output]:
    run, recipe, forms = plan.run, plan.recipe, plan.recipe.conditions
    with collected() as outputs:
        given = plan.data or world(run, recipe.world)
        pictures = dataset(run, recipe.dataset, given) if isinstance(given, Model) else given
        sets = split(run, recipe.split, pictures, "text" in forms.kinds)
        vectors = conditions(run, forms, recipe.generator.resolution, pictures, plan.encoder)
        examples = pictures, sets, vectors, plan.encoder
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


def outline(plan: CgNerfPlan) -> list[str]:
    return [output.name for output in stages(plan.model_copy(update={"run": OUTLINE}))]


@flow(name="cgnerf", flow_run_name="{plan.request.prompt}", persist_result=False)
def train_cgnerf(plan: CgNerfPlan) -> list[Output]:
    with plan.request.recording(Store(plan.run.store), outline(plan)):
        return stages(plan)


def make_plan(
    request: CgNerfRequest, store: str, device: str | None, force: Sequence[str], dry_run: bool
) -> CgNerfPlan:
    """Checks a request and fetches its models, so that a mistake stops the run before any work."""
    recipe = validate(CgNerfRecipe, read_settings(request.preset, overrides=request.settings, folder=CGNERF))
    run = make_run(store, require_gpu(recipe.needs_gpu and not dry_run, device), dry_run)
    run = run.model_copy(update={"id": request.id, "batch": recipe.batch})
    data = None if request.prompt == "mini" else locate_pictures(request.prompt, Store(run.store))
    plan = CgNerfPlan(request=request, recipe=recipe, run=run, data=data)
    run = run.forcing(force, outline(plan))
    models = {role: fetch_model(role, at, recipe.licences, not dry_run) for role, at in recipe.models if at}
    if "text" in recipe.conditions.kinds and not dry_run and encoder_class(models["encoder"].path) is not Clip:
        raise InputError("The text condition needs models.encoder to be a CLIP.")
    return plan.model_copy(update={"run": run, **models})
