"""What was asked for and how far it got, so that any machine can list a store's runs and resume them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from podia.storage.background import in_threads
from podia.storage.heartbeats import running
from podia.storage.manifest import FORMAT, RelativePath
from podia.storage.store import RUNS, Store

Flow = Literal["adapt", "cgnerf"]


class RunRecord(BaseModel):
    format: int = FORMAT
    id: str
    flow: Flow = "adapt"
    prompt: str
    request: dict[str, Any]
    asked: datetime = Field(default_factory=lambda: datetime.now(UTC))
    stages: dict[str, RelativePath | None]  # each one's address, once the run has reached it
    error: str | None = None

    @property
    def method(self) -> str:
        return str(self.request.get("settings", {}).get("method", "podia")) if self.flow == "adapt" else self.flow

    @property
    def options(self) -> dict[str, Any]:
        """What tells it from other runs of its prompt, with dotted keys."""
        asked = {name: value for name, value in self.request.items() if value and name not in ("prompt", "settings")}
        return asked | {key: x for key, x in _dotted(self.request.get("settings", {})) if key != "method"}


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from _dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


class StageSummary(BaseModel):
    name: str
    status: Literal["finished", "running", "pending"]
    uri: str | None = None
    bytes: int = 0


class RunSummary(BaseModel):
    id: str
    prompt: str
    method: str
    options: dict[str, Any]
    asked: datetime
    status: Literal["finished", "running", "failed", "unfinished"]
    error: str | None
    stages: list[StageSummary]


def path_of(run: str) -> str:
    return f"{RUNS}/{run}.json"


def open_run(store: Store, run: RunRecord) -> None:
    """The same request is the same run, however often it is started."""
    if earlier := store.record(path_of(run.id), RunRecord):
        run.stages = {name: earlier.stages.get(name) for name in run.stages}
    store.write_record(path_of(run.id), run)


def note_stage(store: Store, run: str, address: str) -> None:
    """A stage that has come out differently makes the later ones unknown again."""
    name, record = address.partition("/")[0], store.record(path_of(run), RunRecord)
    if record and record.stages.get(name, address) != address:
        later = list(record.stages)[list(record.stages).index(name) :]
        record.stages |= dict.fromkeys(later) | {name: address}
        store.write_record(path_of(run), record)


def note_failure(store: Store, run: str, message: str) -> None:
    if record := store.record(path_of(run), RunRecord):
        store.write_record(path_of(run), record.model_copy(update={"error": message}))


def records(store: Store) -> list[RunRecord]:
    """The oldest first."""
    found = in_threads(lambda path: store.record(path, RunRecord), store.children(RUNS))
    return sorted(filter(None, found), key=lambda record: record.asked)


def summaries(store: Store) -> list[RunSummary]:
    """From manifests alone, without a look at their files."""
    runs, busy = records(store), {beat.address for beat in running(store)}
    addresses = list({address for run in runs for address in run.stages.values() if address})
    manifests = dict(zip(addresses, in_threads(store.manifest, addresses), strict=True))

    def of_stage(name: str, address: str | None) -> StageSummary:
        if not address:
            return StageSummary(name=name, status="pending")
        if address in busy or not (manifest := manifests[address]):
            return StageSummary(name=name, status="running" if address in busy else "pending", uri=store.uri(address))
        size = sum(file.size for file in manifest.files.values())
        return StageSummary(name=name, status="finished", uri=store.uri(address), bytes=size)

    def of_run(run: RunRecord) -> RunSummary:
        stages = [of_stage(*entry) for entry in run.stages.items()]
        seen = {stage.status for stage in stages}
        stopped = "finished" if seen == {"finished"} else "failed" if run.error else "unfinished"
        status = "running" if "running" in seen else stopped
        return RunSummary(**dict(run) | {"stages": stages}, status=status, method=run.method, options=run.options)

    return [of_run(run) for run in runs]
