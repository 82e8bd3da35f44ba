"""PODIA-3D: from a prompt to an adapted generator."""

from contextlib import suppress
from typing import Any

from prefect import flow

from podia.errors import PodiaError
from podia.flows.plan import Plan, make_plan
from podia.flows.request import Request
from podia.storage.runs import note_failure
from podia.storage.store import Store
from podia.tasks.depth import depth
from podia.tasks.export import export
from podia.tasks.finetune import finetune
from podia.tasks.pairs import pairs
from podia.tasks.ppd import ppd
from podia.tasks.references import Output
from podia.tasks.render import render
from podia.tasks.synthesize import synthesize


def stages(plan: Plan) -> list[Output]:
    """The paper's diagram. Every prompt shares the first four stages."""
    run, recipe, models = plan.run, plan.recipe, plan.models
    paired, translated = recipe.pairs.count, recipe.synthesize.count

    sources = render(run, recipe.render, models.source)
    depths = depth(run, sources, models.depth_guided)
    examples = pairs(run, recipe.pairs, sources.first(paired), models.source, models.other, models.general)
    specialised = ppd(run, recipe.ppd, examples, depths.first(paired), models.depth_guided, models.general)

    targets = synthesize(
        run,
        recipe.synthesize,
        plan.texts,
        sources.first(translated),
        depths.first(translated),
        specialised,
        models.general,
    )
    if plan.request.preview:
        return [sources, depths, examples, specialised, targets]
    adapted = finetune(run, recipe.finetune, targets, models.source, models.discriminator)
    results = export(run, recipe.export, recipe.render.poses, adapted, models.source)
    return [sources, depths, examples, specialised, targets, adapted, results]


def recorded(plan: Plan) -> list[Output]:
    """The stages, with the run and any failure noted in the store."""
    plan.request.record(store := Store(plan.run.store))
    try:
        return stages(plan)
    except Exception as error:
        with suppress(Exception):  # the store may be what failed
            note_failure(store, plan.run.id, str(error) if isinstance(error, PodiaError) else type(error).__name__)
        raise


adapt_planned = flow(name="adapt", flow_run_name="{plan.request.prompt}", persist_result=False)(recorded)


@flow(name="adapt", flow_run_name="{prompt}", persist_result=False)
def adapt(
    prompt: str,
    subclasses: tuple[str, ...] = (),
    debias: bool = False,
    preview: bool = False,
    preset: str = "full",
    settings: dict[str, Any] | None = None,
    store: str = "",
    device: str = "",
    force: tuple[str, ...] = (),
) -> list[Output]:
    """Adapts the source generator to a prompt. `settings` has dotted keys, such as {"finetune.kimg": 20}."""
    request = Request(
        prompt=prompt, subclasses=subclasses, debias=debias, preview=preview, preset=preset, settings=settings or {}
    )
    return recorded(make_plan(request, store, device or None, force))
