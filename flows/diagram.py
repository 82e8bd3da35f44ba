"""An adaptation, from a prompt to a generator, its measures and its report."""

from podia.errors import InputError
from podia.flows.methods import BY_TARGETS, DIRECT, METHODS, imported
from podia.flows.plan import Plan, stand_in
from podia.flows.request import Request
from podia.tasks.evaluate import evaluate
from podia.tasks.export import export
from podia.tasks.finetune import finetune
from podia.tasks.references import OUTLINE, Model, Output
from podia.tasks.report import report
from podia.tasks.stage import collected

# What belongs to one machine, or to another method.
_UNREPORTED = {"models", "licences", "dataset", "batch", "scale", "needs_gpu", "invert", "datid3d", *DIRECT}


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
        adapted = finetune(run, recipe.finetune, targets, models.source, models.discriminator)
    elif recipe.method in DIRECT:
        adapted = DIRECT[recipe.method](plan)
    wanted = recipe.deliver and isinstance(adapted, Output)
    results = export(run, recipe.export, poses, adapted, models.source) if wanted else None
    judges = models.source, models.other, models.clip, models.features, models.pose, models.judge
    evaluation = evaluate(run, recipe.evaluate, poses, plan.texts, adapted, targets, *judges)
    if results and isinstance(adapted, Output):
        settings = recipe.model_dump(mode="json", exclude=_UNREPORTED - {recipe.method})
        report(run, plan.request.prompt, plan.texts, settings, evaluation.figures, targets, adapted, results)


def outline(request: Request) -> dict[str, list[str]]:
    """The stages that a request would run, each with the roles of the models that it reads. It needs no store."""
    recipe = request.recipe()
    if recipe.method not in METHODS:
        raise InputError(f"There is no method {recipe.method!r}. Choose from: {', '.join(METHODS)}.")
    if recipe.dataset and (recipe.method != "podia" or recipe.instance.pick or request.preview):
        raise InputError(
            "A dataset takes the place of the targets, so it goes with no other method, instance or preview."
        )
    if recipe.method not in BY_TARGETS and (request.preview or recipe.instance.pick):
        raise InputError(f"The method {recipe.method} makes no targets, so it has no preview and no instance to pick.")
    plan = Plan(request=request, texts=request.texts(), recipe=recipe, run=OUTLINE, dataset=stand_in(""))
    return {output.name: output.figures["models"] for output in stages(plan)}
