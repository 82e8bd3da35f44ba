"""An adaptation, from a prompt to a generator, its measures and its report."""

from podia.errors import InputError
from podia.flows.methods import BY_TARGETS, DIRECT, METHODS, imported
from podia.flows.plan import Plan, stand_in
from podia.flows.request import Request
from podia.models.fit.config import FitConfig
from podia.tasks import fit
from podia.tasks.evaluate import evaluate
from podia.tasks.export import export
from podia.tasks.finetune import finetune
from podia.tasks.references import OUTLINE, Model, Output
from podia.tasks.report import report
from podia.tasks.stage import collected

# What belongs to one machine, or to another method.
_UNREPORTED = {
    "models",
    "licences",
    "dataset",
    "batch",
    "scale",
    "needs_gpu",
    "needs_dataset",
    "invert",
    "datid3d",
    *DIRECT,
}


def stages(plan: Plan) -> list[Output]:
    with collected() as outputs:
        _adapt(plan)
    return outputs


def _adapt(plan: Plan) -> None:
    run, recipe, models, poses = plan.run, plan.recipe, plan.models, plan.recipe.render.poses
    make_targets = imported if recipe.dataset else BY_TARGETS.get(recipe.method)
    targets = make_targets(plan) if make_targets else None
    if plan.request.preview:
        return
    adapted: Output | Model = models.source
    if targets:
        adapted = _fine_tune(plan, targets)
    elif recipe.method in DIRECT:
        adapted = DIRECT[recipe.method](plan)
    wanted = recipe.deliver and isinstance(adapted, Output)
    results = export(run, recipe.export, poses, adapted, models.source) if wanted else None
    clip, pose, judge = _trusted(plan, targets)
    judges = models.source, models.other, clip, models.features, pose, judge
    evaluation = evaluate(run, recipe.evaluate, poses, plan.texts, adapted, targets, *judges)
    if results and isinstance(adapted, Output):
        settings = recipe.model_dump(mode="json", exclude=_UNREPORTED - {recipe.method})
        report(run, plan.request.prompt, plan.texts, settings, evaluation.figures, targets, adapted, results)


def _fine_tune(plan: Plan, targets: Output) -> Output:
    config, models = plan.recipe.finetune, plan.models
    if isinstance(config, FitConfig):
        perceptual = models.perceptual if config.needs_encoder else None
        return fit.finetune(plan.run, config, plan.recipe.render.seed, targets, models.source, perceptual)
    return finetune(plan.run, config, targets, models.source, models.discriminator)


def _trusted(plan: Plan, targets: Output | None) -> tuple[Model | None, Model | None, Model | None]:
    """The CLIP, the pose encoder and the judge, each if its verdict on these targets can mean anything."""
    models, locations = plan.models, plan.recipe.models
    if not targets or targets.name not in ("dataset", "cameras"):
        return models.clip if locations.clip else None, models.pose, models.judge
    if locations.judge:  # a judge and its fellows know only the procedural world, and these may be photographs
        return None, None, None
    found_them = targets.name == "cameras"  # then the probe would mark its own work
    return models.clip if locations.clip else None, None if found_them else models.pose, None


def outline(
    request: Request, dataset: Model | Output | None = None, finds_cameras: bool = False
) -> dict[str, list[str]]:
    """The stages that a request would run, each with the roles of the models that it reads. It needs no store."""
    recipe = request.recipe()
    if recipe.method not in METHODS:
        raise InputError(f"There is no method {recipe.method!r}. Choose from: {', '.join(METHODS)}.")
    if recipe.needs_dataset and not recipe.dataset:
        raise InputError(f"The preset {request.preset} learns from your pictures. Give their folder with --dataset.")
    if recipe.dataset and (recipe.method != "podia" or recipe.instance.pick or request.preview):
        raise InputError(
            "A dataset takes the place of the targets, so it goes with no other method, instance or preview."
        )
    if recipe.method not in BY_TARGETS and (request.preview or recipe.instance.pick):
        raise InputError(f"The method {recipe.method} makes no targets, so it has no preview and no instance to pick.")
    pictures = {"dataset": dataset if isinstance(dataset, Output) else stand_in(""), "finds_cameras": finds_cameras}
    plan = Plan(request=request, texts=request.texts(), recipe=recipe, run=OUTLINE, **pictures)
    return {output.name: output.figures["models"] for output in stages(plan)}
