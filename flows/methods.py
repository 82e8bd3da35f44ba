"""Each method as its paper draws it. Most make a target set for `finetune`; the others tune the generator directly."""

from collections.abc import Callable

from podia.flows.plan import Plan
from podia.tasks import baselines
from podia.tasks.cameras import cameras
from podia.tasks.dataset import DatasetConfig, dataset
from podia.tasks.datid import filter_targets, reconstructor
from podia.tasks.depth import depth
from podia.tasks.instance import tune_general, tune_guide
from podia.tasks.pairs import pairs
from podia.tasks.ppd import ppd
from podia.tasks.references import Model, Output
from podia.tasks.render import render
from podia.tasks.synthesize import SynthesizeConfig, candidates, synthesize


def podia(plan: Plan, eta: float | None = None) -> Output:
    """PODIA-3D. Every prompt shares the first four stages."""
    run, recipe, models, paired = plan.run, plan.recipe, plan.models, plan.recipe.pairs.count
    sources = render(run, recipe.render, models.source)
    depths = depth(run, sources, models.depth_guided)
    examples = pairs(run, recipe.pairs, sources.first(paired), models.source, models.other, models.general)
    specialised = ppd(run, recipe.ppd, examples, depths.first(paired), models.depth_guided, models.general)
    return _translate(plan, recipe.synthesize.with_eta(eta), sources, depths, specialised)


def dgd(plan: Plan) -> Output:
    sources = render(plan.run, plan.recipe.render, plan.models.source)
    depths = depth(plan.run, sources, plan.models.depth_guided)
    return _translate(plan, plan.recipe.synthesize.with_eta(1), sources, depths, plan.models.depth_guided)


def sd(plan: Plan) -> Output:
    sources = render(plan.run, plan.recipe.render, plan.models.source)
    return _translate(plan, plan.recipe.synthesize.with_eta(0), sources)


def datid3d(plan: Plan) -> Output:
    run, recipe, models, config = plan.run, plan.recipe, plan.models, plan.recipe.datid3d
    sources = render(run, recipe.render, models.source)
    targets = _translate(plan, config.synthesize.with_eta(0), sources)
    if plan.request.preview:
        return targets
    text = f"{recipe.pairs.source.caption} {config.reconstructor.token}"
    restorer = reconstructor(run, config.reconstructor, text, sources, models.general)
    poses, translated = recipe.render.poses, sources.first(config.synthesize.count)
    judges = restorer, models.general, models.source, models.filter_clip, models.pose
    return filter_targets(run, config.filter, poses, recipe.evaluate.probe, text, targets, translated, *judges)


def imported(plan: Plan) -> Output:
    run, models = plan.run, plan.models
    pictures = dataset(run, DatasetConfig(), plan.dataset) if isinstance(plan.dataset, Model) else plan.dataset
    if not plan.finds_cameras:
        return pictures
    return cameras(run, plan.recipe.cameras, pictures, models.source, models.other, models.pose)


def _translate(
    plan: Plan,
    config: SynthesizeConfig,
    sources: Output,
    depths: Output | None = None,
    guide: Model | Output | None = None,
) -> Output:
    """`guide` takes the noisy steps, and the general model the rest. With a picked look, both first learn that."""
    run, look, texts, stock = plan.run, plan.recipe.instance, plan.texts, plan.models.general
    general: Model | Output = stock

    def first(count: int) -> tuple[Output, Output | None]:
        return sources.first(count), depths and depths.first(count)

    if look.pick:
        pool = candidates(run, config.model_copy(update={"count": look.count}), texts, *first(look.count), guide, stock)
        texts = [look.text(texts)]
        guide = guide and tune_guide(run, look, texts[0], pool, first(look.count)[1], guide, stock)
        general = stock if config.sampling.eta == 1 else tune_general(run, look, texts[0], pool, None, stock, stock)
    return synthesize(run, config, texts, *first(config.count), guide, general)


def nada(plan: Plan) -> Output:
    recipe, models, caption = plan.recipe, plan.models, plan.recipe.pairs.source.caption
    return baselines.nada(plan.run, recipe.nada, recipe.render.poses, caption, plan.texts, models.source, models.clip)


def hyperdomainnet(plan: Plan) -> Output:
    recipe, models, caption = plan.recipe, plan.models, plan.recipe.pairs.source.caption
    networks = models.source, models.clip, models.second_clip
    return baselines.hyperdomainnet(
        plan.run, recipe.hyperdomainnet, recipe.render.poses, caption, plan.texts, *networks
    )


def styleganfusion(plan: Plan) -> Output:
    recipe, models = plan.recipe, plan.models
    networks = models.source, models.general, models.perceptual, models.clip
    return baselines.styleganfusion(plan.run, recipe.styleganfusion, recipe.render.poses, plan.texts, *networks)


Method = Callable[[Plan], Output]
BY_TARGETS: dict[str, Method] = {
    "podia": podia,
    "sd": sd,
    "dgd": dgd,
    "ppd": lambda plan: podia(plan, eta=1),
    "datid3d": datid3d,
}
DIRECT: dict[str, Method] = {"nada": nada, "hyperdomainnet": hyperdomainnet, "styleganfusion": styleganfusion}
METHODS = ("source", *BY_TARGETS, *DIRECT)
