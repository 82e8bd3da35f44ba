"""Whatever stops a run, resuming it ends in the very files of a run that was never stopped."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from helpers import QUICK
from services import api, environment, free_port, podia_line, started, wait_for

import podia
from podia.models import training
from podia.storage.store import Store

STAGES = ["render", "depth", "pairs", "ppd", "synthesize", "finetune", "export"]
SETTINGS = {"finetune.kimg": 0.048, "finetune.augment": "true", "finetune.ada_kimg": 0.1, "finetune.ada_target": 0}
SETTINGS |= {"ppd.epochs": 2}


@pytest.fixture(scope="module", autouse=True)
def _one_thread(prefect_server):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def adapt(store):
    return podia.adapt("a horse", preset="mini", settings=QUICK | SETTINGS, store=store)


def digests(store):
    manifests = (json.loads(path.read_text()) for name in STAGES for path in store.glob(f"{name}/*/manifest.json"))
    return {(m["spec"]["stage"], name): file["sha256"] for m in manifests for name, file in m["files"].items()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    adapt(store := tmp_path_factory.mktemp("unbroken"))
    return store


def without(unbroken, folder, *stages):
    return shutil.copytree(unbroken, folder / "store", ignore=shutil.ignore_patterns(*stages))


def die_while_writing(store, victim, survivors):
    """Runs the stages, and is killed half-way through writing a file whose path holds `victim`."""
    from fsspec.implementations.local import LocalFileSystem

    from podia.flows.adapt import adapt_planned
    from podia.flows.planning import make_plan
    from podia.flows.request import Request

    put, spared = LocalFileSystem.put_file, iter(range(survivors))

    def put_half(self, source, target):
        if victim in target and next(spared, None) is None:
            Path(target).write_bytes(Path(source).read_bytes()[:100])
            os.kill(os.getpid(), signal.SIGKILL)
        put(self, source, target)

    LocalFileSystem.put_file, training.CHECKPOINT_SECONDS, training.CHECKPOINT_SHARE = put_half, 0, float("inf")
    torch.set_num_threads(1)
    adapt_planned(make_plan(Request(prompt="a horse", preset="mini", settings=QUICK | SETTINGS), str(store)))


def kill_during(store, victim, survivors, monkeypatch):
    from prefect.settings import PREFECT_API_URL

    monkeypatch.setenv("PREFECT_API_URL", PREFECT_API_URL.value())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["podia.flows.adapt"])
    (process := context.Process(target=die_while_writing, args=(store, victim, survivors))).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_kill_9_in_mid_write_in_every_stage(unbroken, tmp_path, monkeypatch, caplog):
    deaths = [("/render/", 0), ("/depth/", 1), ("/pairs/", 3), ("/ppd/checkpoints/", 4), ("/synthesize/", 0)]
    for victim, survivors in [*deaths, ("/finetune/checkpoints/", 6), ("/export/", 1)]:
        kill_during(tmp_path, victim, survivors, monkeypatch)
        (run,) = podia.runs(tmp_path)
        finished = [stage.name for stage in run.stages if stage.status == "finished"]
        assert (run.status, finished) == ("unfinished", STAGES[: STAGES.index(victim.split("/")[1])])
    (result,) = podia.resume(store=tmp_path)
    assert [stage.status for stage in result.stages] == ["cached"] * 6 + ["ran"] * 3
    assert digests(tmp_path) == digests(unbroken)
    assert podia.resume(store=tmp_path) == []
    assert podia.prune(tmp_path) and not list(tmp_path.rglob(".partial-*"))
    assert {stage.status for stage in adapt(tmp_path).stages} == {"cached"}


def test_a_damaged_checkpoint_and_a_cut_off_shard_are_made_again(unbroken, tmp_path, monkeypatch):
    store = without(unbroken, tmp_path, "finetune", "export")
    kill_during(store, "/finetune/checkpoints/", 3, monkeypatch)
    for file in (*store.glob("finetune/checkpoints/*/*/*.safetensors"), *store.glob("synthesize/shards/*/*/*.parquet")):
        file.write_bytes(file.read_bytes()[:-9])
    assert [stage.name for stage in adapt(store).stages if stage.status == "ran"] == STAGES[4:]
    assert digests(store) == digests(unbroken)


def test_a_full_disk_is_named_and_loses_nothing(unbroken, tmp_path, monkeypatch):
    store = without(unbroken, tmp_path, "export")

    def full(source, target):
        Path(target).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(podia.PodiaError, match="is full"):
        patch.setattr(Store(str(store)).fs, "put_file", full)
        adapt(store)
    (run,) = podia.runs(store)
    assert run.status == "failed" and "is full" in run.error and not list(store.rglob(".partial-*"))
    podia.resume(run.id, store=store)
    assert digests(store) == digests(unbroken) and podia.runs(store)[0].status == "finished"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_first(unbroken, tmp_path, monkeypatch, number):
    from podia.models.eg3d.finetune import Finetuner

    store, step, taken = without(unbroken, tmp_path, "finetune", "export"), Finetuner.step, []

    def signalled(self, index):
        taken.append(index)
        if len(taken) == 5:
            signal.raise_signal(number)
        return step(self, index)

    def stop(number, frame):
        raise KeyboardInterrupt

    monkeypatch.setattr(Finetuner, "step", signalled)
    usual = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(BaseException) as caught:
            adapt(store)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert not isinstance(caught.value, Exception)
    adapt(store)
    assert taken == list(range(12)) and digests(store) == digests(unbroken)


def test_two_commands_at_once_and_one_killed(unbroken, tmp_path):
    """They share a Prefect database too. The killed one ends up Crashed, and its server goes with it."""
    store, logs = without(unbroken, tmp_path, "finetune", "export"), [tmp_path / "first", tmp_path / "second"]
    line, env = podia_line("adapt", "a horse", "--store", store, changes=SETTINGS), environment(tmp_path / "prefect")
    with started(line, env, logs[0]) as first:
        wait_for(lambda: "finetune: running" in logs[0].read_text())
        first.send_signal(signal.SIGSTOP)
        family = psutil.Process(first.pid).children(recursive=True)
        with started(line, env, logs[1]) as second:
            wait_for(lambda: "waiting for another run" in logs[1].read_text())
            assert podia.runs(store)[0].status == "running"
            first.kill()
            assert second.wait() == 0, logs[1].read_text()
    assert len(family) == 2
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    assert digests(store) == digests(unbroken) and "Traceback" not in logs[1].read_text()

    port = free_port()
    with started(podia_line("ui", "--port", port, "--no-browser"), env, tmp_path / "ui"):
        runs = wait_for(lambda: api(f"http://127.0.0.1:{port}/api", "flow_runs/filter", sort="START_TIME_ASC"))
    assert [(run["name"], run["state_name"]) for run in runs] == [("a horse", "Crashed"), ("a horse", "Completed")]
