"""Going on after a machine is lost, and leaving alone what is alive."""

import os
import subprocess
import sys
import threading
import time

import pytest
from helpers import QUICK
from prefect import flow, get_client
from prefect.states import Running

import podia
from podia.flows import guardian
from podia.storage import heartbeats
from podia.storage.runs import records
from podia.storage.store import Store

pytestmark = pytest.mark.usefixtures("prefect_server")


def running_flow_run():
    with get_client(sync_client=True) as client:
        return str(client.create_flow_run(flow(name="elsewhere")(lambda: None), state=Running()).id)


def state_of(flow_run):
    with get_client(sync_client=True) as client:
        return client.read_flow_run(flow_run).state_name


def test_resume_takes_over_from_a_machine_that_was_just_lost_and_not_from_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeats, "DEAD_SECONDS", 3)
    monkeypatch.setattr(heartbeats, "POLL_SECONDS", 0.1)
    for prompt in ("a horse", "a pig"):
        podia.adapt(prompt, preset="mini", settings=QUICK, store=tmp_path, preview=True)
    store, flow_runs, stop = Store(str(tmp_path)), [running_flow_run(), running_flow_run()], threading.Event()
    addresses = [record.stages["synthesize"] for record in records(store)]

    def beat(index):
        name, now = f"heartbeats/{index:032x}.json", time.time()
        whose = {"machine": "far", "process": 1, "flow_run": flow_runs[index]}
        made = heartbeats.Heartbeat(name=name, address=addresses[index], needs=[], started=0, latest=now, **whose)
        store.write_record(name, made)

    def keep_beating():
        while not stop.wait(0.3):
            beat(1)

    for index, address in enumerate(addresses):
        store.remove(address)
        beat(index)
    (heart := threading.Thread(target=keep_beating)).start()
    try:
        assert [run.status for run in podia.runs(tmp_path)] == ["running", "running"]
        assert [(run.prompt, run.stages[-1].status) for run in podia.resume(store=tmp_path)] == [("a horse", "ran")]
    finally:
        stop.set()
        heart.join()
    assert [state_of(run) for run in flow_runs] == ["Crashed", "Running"]


def test_a_guardian_ends_only_the_runs_that_report_to_its_own_server(monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "ours")
    runs, waiting = {api: running_flow_run() for api in ("ours", "theirs")}, [sys.executable, "-c", "input()"]
    ours, theirs = (
        subprocess.Popen(waiting, env=os.environ | {"PREFECT_API_URL": api, "PREFECT__FLOW_RUN_ID": run}, stdin=-1)
        for api, run in runs.items()
    )
    with ours, theirs:
        guardian._end_runs(set(runs.values()))
        assert ours.poll() is not None and theirs.poll() is None
        theirs.kill()
    assert [state_of(run) for run in runs.values()] == ["Crashed", "Running"]
