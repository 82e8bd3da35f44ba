"""How long a stage should take, from those of its kind that the store holds."""

from collections.abc import Sequence

from podia.storage.background import in_threads
from podia.storage.manifest import Spec
from podia.storage.store import Store

SAMPLE = 20  # entries read


def estimate_seconds(store: Store, spec: Spec, models: Sequence[str]) -> float | None:
    """The overall pace of entries made with the same `models`, times this one's amount of work."""
    earlier = filter(None, in_threads(store.manifest, store.children(spec.stage)[:SAMPLE]))
    same_recipe = (entry for entry in earlier if entry.spec.config.keys() == spec.config.keys())
    alike = [entry for entry in same_recipe if all(entry.spec.inputs.get(name) == spec.inputs[name] for name in models)]
    seconds, amount = sum(entry.seconds for entry in alike), sum(_amount(entry.spec) for entry in alike)
    return round(seconds / amount * _amount(spec), 1) if alike else None


def _amount(spec: Spec) -> float:
    config = spec.config.get("config", {})
    amounts = (config[name] for name in ("count", "kimg", "epochs", "steps") if config.get(name))
    units = next(amounts, len(config.get("seeds", [0])))
    return float(units * config.get("sampling", {}).get("steps", 1))
