"""The flow that adapts a generator to a prompt."""

from typing import Any

from prefect import flow

from podia.flows.diagram import outline, stages
from podia.flows.plan import Plan
from podia.flows.planning import make_plan
from podia.flows.request import Request
from podia.storage.store import Store
from podia.tasks.references import Output


def recorded(plan: Plan) -> list[Output]:
    with plan.request.recording(Store(plan.run.store), outline(plan.request, plan.dataset, plan.finds_cameras)):
        return stages(plan)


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
    fast: bool = False,
) -> list[Output]:
    """Adapts the source generator to a prompt. `settings` has dotted keys, such as {"finetune.kimg": 20}."""
    changes = (settings or {}) | ({"fast": True} if fast else {})
    request = Request(
        prompt=prompt, subclasses=subclasses, debias=debias, preview=preview, preset=preset, settings=changes
    )
    return recorded(make_plan(request, store, device or None, force))
