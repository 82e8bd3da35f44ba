"""Heartbeats, locks, retries and pruning, on stores made by hand."""

import errno
import subprocess
import sys
import threading
import time
import uuid

import pytest
from services import wait_for

import podia
from podia.flows.request import Request
from podia.storage import heartbeats, retry
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.heartbeats import claim, running
from podia.storage.manifest import Manifest, Spec
from podia.storage.runs import records
from podia.storage.store import Store, scratch_folder
from podia.tasks import gpus


@pytest.fixture(params=["local", "memory"])
def store(request, tmp_path):
    return Store(str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}")


def spec(stage, name=""):
    return Spec(stage=stage, version=1, config={"name": name})


def save(store, where, content=b"x", **options):
    with scratch_folder() as folder:
        (folder / "data").write_bytes(content)
        return store.save(where, folder, **options)


def checkpoint(store, where):
    StoredCheckpoints(store, where).save(lambda path: path.write_bytes(b"weights"))
    return StoredCheckpoints(store, where).spec


def test_prune_removes_only_what_nothing_needs(store, monkeypatch):
    used, loose = (save(store, spec("render/shards", name)) for name in ("used", "loose"))
    store.publish(Manifest(spec=spec("render"), files=used.files))
    replaced = save(store, spec("ppd"), b"old").files["data"].path
    save(store, spec("ppd"), b"new", replace=True)
    outdone, resumable = checkpoint(store, spec("ppd")), checkpoint(store, spec("finetune"))
    partial, own = f"{spec('depth').address}/{'0' * 16}/.partial-{'a' * 32}", ["notes.txt", "render/mine/notes.txt"]
    for path in (partial, *own):
        store.fs.makedirs(store.locate(path).rpartition("/")[0], exist_ok=True)
        store.fs.pipe_file(store.locate(path), b"abc")
    Request(prompt="a horse").record(store, ["render"])

    before = store.sizes()
    foreseen = podia.prune(store.uri(), dry_run=True)
    assert store.sizes() == before and podia.prune(store.uri()) == foreseen
    gone = before.keys() - store.sizes().keys()
    assert {path for path in gone if not path.startswith(outdone.address)} == {replaced, partial}
    assert store.find(outdone) is None and store.find(resumable) and store.find(loose.spec) and records(store)

    monkeypatch.setattr(heartbeats, "DEAD_SECONDS", 0)
    podia.prune(store.uri(), keep_days=0)
    assert not (store.manifest(resumable.address) or store.manifest(loose.spec.address) or records(store))
    assert all(store.find(kept) for kept in (spec("render"), used.spec, spec("ppd"))) and set(own) <= set(store.sizes())


def test_prune_spares_what_a_running_stage_writes_or_reads(store):
    read = save(store, spec("synthesize"), b"old").files["data"]
    save(store, spec("synthesize"), b"new", replace=True)
    checkpoint(store, spec("finetune"))
    with claim(store, spec("finetune").address, [read.path]):
        assert podia.prune(store.uri(), keep_days=0) == {}
    assert len(podia.prune(store.uri(), keep_days=0)) == 3


def test_a_claim_waits_for_a_live_run_and_not_for_a_dead_one(store, monkeypatch):
    monkeypatch.setattr(heartbeats, "POLL_SECONDS", 0.01)
    order = []

    def second():
        with claim(store, "ppd/a"):
            order.append("second")

    with claim(store, "ppd/a"), claim(store, "ppd/b"):
        (thread := threading.Thread(target=second)).start()
        beats = wait_for(lambda: len(found := running(store)) == 3 and found)
        order.append("first")
    thread.join()
    assert order == ["first", "second"] and running(store) == []

    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    for death in ({"process": ended.pid}, {"machine": "far", "latest": time.time() - 100}):
        store.write_record(beats[0].name, beats[0].model_copy(update=death))
        assert running(store) == []
        assert len(podia.prune(store.uri())) == ("process" in death)  # by the store's clock, the other has just beaten
    store.write_record(beats[0].name, beats[0].model_copy(update={"machine": "far", "process": ended.pid}))
    assert len(running(store)) == 1


def test_a_gpu_is_never_shared_and_a_killed_holder_frees_it(monkeypatch):
    monkeypatch.setattr(gpus, "POLL_SECONDS", 0.01)
    names, held = [uuid.uuid4().hex for _ in range(2)], []
    code = f"from podia.tasks.gpus import hold_any\nwith hold_any({names}, 1): print(flush=True); input()"

    def take_both():
        with gpus.hold_any(names, 2) as places:
            held.extend(places)

    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with gpus.hold_any(names, 1) as places:
            assert places == [1]
        (thread := threading.Thread(target=take_both)).start()
        thread.join(0.3)
        assert not held
        holder.kill()
    thread.join()
    assert held == [0, 1]


@pytest.mark.parametrize(
    ("error", "calls", "raised"),
    [
        (ConnectionResetError(), 4, podia.PodiaError),
        (PermissionError(), 1, PermissionError),
        (podia.InputError(), 1, podia.InputError),
        (OSError(errno.ENOSPC, "full"), 1, OSError),
    ],
)
def test_only_passing_errors_are_retried(error, calls, raised, monkeypatch):
    monkeypatch.setattr(retry, "WAITS", (0, 0, 0))
    seen = []

    def failing():
        seen.append(1)
        raise error

    with pytest.raises(raised):
        retry.patient(failing)()
    assert len(seen) == calls


def test_a_run_record_holds_no_credentials_and_no_machine(store):
    models = {"models.source": "https://me:hunter2@host/a.pkl?token=hunter2#sha256=ab"}
    request = Request(prompt="a horse", settings=models | {"scale.ranks": 2, "batch.render": 1})
    request.record(store, ["render"])
    (record,) = records(store)
    assert record.request["settings"] == {"models": {"source": "https://host/a.pkl#sha256=ab"}}
    assert record.id == Request(prompt="a horse", settings=models).id == Request(**record.request).id
