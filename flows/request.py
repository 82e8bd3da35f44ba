"""What a user asks for. It is kept in the store, so that the run can be resumed from any machine."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator
from pydantic_core import to_jsonable_python

from podia.config import Config
from podia.errors import PodiaError
from podia.flows.recipe import Recipe
from podia.presets import merge, read_changes, read_settings, validate
from podia.storage.keys import key_of
from podia.storage.runs import Flow, RunRecord, note_failure, open_run
from podia.storage.sources import from_anywhere
from podia.storage.store import Store

SHARED_STAGES = ("render", "depth", "pairs", "ppd", "reconstructor")


class AnyRequest(Config):
    flow: ClassVar[Flow]

    prompt: str
    preset: str = "full"
    settings: Annotated[dict[str, Any], AfterValidator(partial(to_jsonable_python, fallback=list))] = {}
    """Laid over the preset."""

    def changed(self, overrides: Mapping[str, Any] | None) -> Self:
        settings = merge(read_changes(overrides=self.settings), read_changes(overrides=overrides))
        return self.model_copy(update={"settings": settings})

    @property
    def id(self) -> str:
        return key_of(self._portable())[:8]

    @property
    def result(self) -> str | None:
        """What a folder that holds its files is marked with. None lets any run replace them."""
        return self.id

    def record(self, store: Store, stages: Iterable[str]) -> None:
        asked = {"id": self.id, "flow": self.flow, "prompt": self.prompt, "request": self._portable()}
        open_run(store, RunRecord(**asked, stages=dict.fromkeys(stages)))

    @contextmanager
    def recording(self, store: Store, stages: Iterable[str]) -> Iterator[None]:
        """Notes the run in the store, and its failure if the block fails."""
        self.record(store, stages)
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # the store may be what failed
                note_failure(store, self.id, str(error) if isinstance(error, PodiaError) else type(error).__name__)
            raise

    def _portable(self) -> dict[str, Any]:
        """Without what suits only one machine, or could be a credential."""
        settings = read_changes(overrides=self.model_dump(mode="json")["settings"])
        settings = {name: table for name, table in settings.items() if name not in ("batch", "scale")}
        for role, location in settings.get("models", {}).items():
            settings["models"][role] = from_anywhere(location)
        if isinstance(settings.get("dataset"), str):
            settings["dataset"] = from_anywhere(settings["dataset"])
        return self.model_dump(mode="json") | {"settings": settings}


class Request(AnyRequest):
    flow = "adapt"

    subclasses: tuple[str, ...] = ()
    debias: bool = False
    preview: bool = False

    @property
    def result(self) -> str | None:
        return None if self.preview else self.id

    def recipe(self) -> Recipe:
        return validate(Recipe, read_settings(self.preset, overrides=self.settings))

    def texts(self) -> list[str]:
        return self.recipe().prompts.texts(self.prompt, self.subclasses, self.debias)
