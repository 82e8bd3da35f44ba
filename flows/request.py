"""What a user asks for. It is kept in the store, so that the run can be resumed from any machine."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator
from pydantic_core import to_jsonable_python

from podia.config import Config
from podia.flows.recipe import Recipe
from podia.presets import read_changes, read_settings, validate
from podia.storage.keys import key_of
from podia.storage.runs import open_run
from podia.storage.sources import without_secrets
from podia.storage.store import Store

SHARED_STAGES = ("render", "depth", "pairs", "ppd", "reconstructor")


class Request(Config):
    prompt: str
    subclasses: tuple[str, ...] = ()
    debias: bool = False
    preview: bool = False
    preset: str = "full"
    settings: Annotated[
        dict[str, Any], AfterValidator(partial(to_jsonable_python, fallback=list))
    ] = {}  # laid over the preset

    def recipe(self) -> Recipe:
        return validate(Recipe, read_settings(self.preset, overrides=self.settings))

    def texts(self) -> list[str]:
        return self.recipe().prompts.texts(self.prompt, self.subclasses, self.debias)

    def changed(self, overrides: Mapping[str, Any] | None) -> Self:
        return self.model_copy(update={"settings": read_changes(overrides={**self.settings, **(overrides or {})})})

    @property
    def id(self) -> str:
        return key_of(self._portable())[:8]

    def record(self, store: Store, stages: Iterable[str]) -> None:
        open_run(store, self.id, self.prompt, self._portable(), list(stages))

    def _portable(self) -> dict[str, Any]:
        """Without what suits only one machine, or could be a credential."""
        settings = read_changes(overrides=self.model_dump(mode="json")["settings"])
        settings = {name: table for name, table in settings.items() if name not in ("batch", "scale")}
        for role, location in settings.get("models", {}).items():
            settings["models"][role] = _from_anywhere(location)
        if "dataset" in settings:
            settings["dataset"] = _from_anywhere(settings["dataset"])
        return self.model_dump(mode="json") | {"settings": settings}


def _from_anywhere(location: str) -> str:
    local = Path(location).expanduser()
    return str(local.resolve()) if location and local.exists() else without_secrets(location)
