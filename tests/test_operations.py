"""Batches, deployments, S3, the UI and scaling out, each against the real thing on loopback."""

import gc
import json
import shutil
import subprocess
import time
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import torch
import yaml
from helpers import QUICK, browser_page, set_options
from moto.server import ThreadedMotoServer
from prefect import get_client
from prefect.workers.process import ProcessWorker
from services import BIN, SECRET, api, environment, free_port, podia_line, s3_environment, started, wait_for
from test_pipeline import STAGES, files, ran, rows

import podia
from podia.cli import main
from podia.models import training
from podia.tasks import progress

ODD_PROMPTS = [
    'a "horse"',
    "../../a pig/",
    "$(touch x) a wolf",
    "<script>alert(1)</script> a bear",
    "=1+1 a duck",
    "馬 cat",
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, prefect_server):
    """A store with one finished run."""
    store = tmp_path_factory.mktemp("shared")
    return store, podia.adapt("a horse", preset="mini", settings=QUICK, store=store)


@pytest.fixture
def store(shared, tmp_path):
    return shutil.copytree(shared[0], tmp_path / "store")


def test_a_batch_goes_on_after_a_failure_and_keeps_prompts_as_text(store, tmp_path, capsys):
    (tmp_path / "list.txt").write_text("\n".join(["a teapot", *ODD_PROMPTS]), encoding="utf-8")
    command = ["batch", str(tmp_path / "list.txt"), "--preset=mini", f"--store={store}", *set_options(QUICK)]
    assert main([*command, "--dry-run"]) == 1
    foreseen = capsys.readouterr().out.splitlines()
    assert "failed: These models know nothing" in foreseen[0] and "  would run report" in foreseen[1]
    assert "would run synthesize, finetune, export, evaluate, report, about 0:00:" in foreseen[2]
    assert foreseen[-1].startswith("Runs: 7, failed: 1, about 0:")

    assert main([*command, "--preview", "--json", f"--out={tmp_path / 'out'}"]) == 1
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["prompt"] for run in runs if not run["error"]] == ODD_PROMPTS
    assert {Path(run["preview"]).parents[1] for run in runs[1:]} == {tmp_path / "out"}
    assert {run.prompt for run in podia.runs(store) if run.status == "finished"} == {"a horse", *ODD_PROMPTS}
    assert main(["runs", f"--store={store}"]) == 0 and "'<script>alert(1)</script> a bear'" in capsys.readouterr().out


def test_training_shows_its_progress_while_it_runs(store, monkeypatch):
    from podia.models.eg3d.finetune import Finetuner

    step, shown = Finetuner.step, []

    def watched(self, index):
        with get_client(sync_client=True) as client:
            shown.extend(
                a.data for a in client.read_artifacts(limit=1, sort="CREATED_DESC") if a.key == "finetune-progress"
            )
        return step(self, index)

    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(Finetuner, "step", watched)
    podia.adapt(
        "a horse", preset="mini", settings=QUICK | {"finetune.kimg": 0.016, "export.seeds": range(1)}, store=store
    )
    assert shown == [25, 50, 75]


def test_fifty_prompts_in_flat_memory(store, tmp_path, monkeypatch):
    from podia import batches

    (tmp_path / "list.csv").write_text("prompt,seed\n" + "".join(f"a horse,{seed}\n" for seed in range(1, 51)))
    flow, memory = batches._FLOWS["adapt"], []

    def watched(*arguments):
        memory.append(psutil.Process().memory_info().rss)
        return flow.fulfil(*arguments)

    monkeypatch.setitem(batches._FLOWS, "adapt", flow._replace(fulfil=watched))
    gc.freeze()  # or each stage's collection would walk everything that the other tests left
    results = podia.batch(tmp_path / "list.csv", preset="mini", settings=QUICK, store=store, preview=True)
    gc.unfreeze()
    assert [ran(result) for result in results] == [["synthesize"]] * 50
    assert len({files(result, "synthesize")["rows-00000.parquet"].read_bytes() for result in results}) == 50
    assert memory[-1] - memory[10] < 100 * 2**20


def test_two_dask_workers_give_the_rows_that_one_does(shared, tmp_path):
    settings = QUICK | {"render.count": 110, "synthesize.count": 110, "synthesize.sampling.steps": 2}
    one, two = (
        podia.adapt("a pig", preset="mini", settings=settings | {"scale.workers": n}, store=tmp_path / str(n))
        for n in (1, 2)
    )
    for stage in ("render", "depth", "pairs", "synthesize"):
        for expected, actual in zip(rows(one, stage), rows(two, stage), strict=True):
            column, top = ("depth", 65535) if stage == "depth" else ("image", 255)
            pictures = [torch.from_numpy(np.asarray(row.pop(column), float)) for row in (expected, actual)]
            assert actual == expected and (pictures[0] - pictures[1]).abs().mean() < top / 500


def test_two_ranks_train_as_one_does_and_resume(shared, tmp_path, monkeypatch):
    """The stage itself fails unless the ranks end with equal weights."""
    from podia.models.eg3d.finetune import Finetuner

    settings, step, taken = (
        QUICK | {"finetune.batch": 8, "finetune.kimg": 0.032, "finetune.augment": True},
        Finetuner.step,
        [],
    )

    def adapt(name, ranks):
        if not (tmp_path / name).exists():
            shutil.copytree(shared[0], tmp_path / name, ignore=shutil.ignore_patterns("ppd"))
        return podia.adapt("a horse", preset="mini", settings=settings | {"scale.ranks": ranks}, store=tmp_path / name)

    def failing_once(self, index):
        taken.append(index)
        if len(taken) == 3:
            raise podia.PodiaError("stopped")
        return step(self, index)

    one, two = adapt("one", 1), adapt("two", 2)
    assert two.stages[3].figures["loss"] == pytest.approx(one.stages[3].figures["loss"], rel=0.01)
    assert two.stages[5].figures == pytest.approx(one.stages[5].figures, rel=0.1, abs=0.02)

    expected = files(two, "finetune")["generator.safetensors"].read_bytes()
    shutil.rmtree(tmp_path / "two" / "finetune")
    for name, value in {"CHECKPOINT_SECONDS": 0, "CHECKPOINT_SHARE": float("inf")}.items():
        monkeypatch.setattr(training, name, value)
    monkeypatch.setattr(Finetuner, "step", failing_once)
    with pytest.raises(podia.PodiaError, match="stopped"):
        adapt("two", 2)
    assert files(adapt("two", 2), "finetune")["generator.safetensors"].read_bytes() == expected
    assert taken == [0, 1, 2, 2, 3]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_s3_with_an_outage_then_an_empty_database_then_the_ui(tmp_path):
    port, ui_port, log = free_port(), free_port(), tmp_path / "log"
    (moto := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
    options = {"key": "test", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}", "use_listings_cache": False}
    (s3 := fsspec.filesystem("s3", **options)).mkdir("bucket")
    line = podia_line("adapt", ODD_PROMPTS[3], "--store=s3://bucket/store", "--json", changes={})
    first, second = (environment(tmp_path / name, **s3_environment(port), AWS_MAX_ATTEMPTS="1") for name in "ab")
    try:
        with started(line, first, log) as process:
            wait_for(lambda: "pairs: running" in log.read_text())
            moto.stop()
            wait_for(lambda: "Trying again" in log.read_text())
            (moto := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
            assert process.wait() == 0, log.read_text()
        again = subprocess.run(line, env=second, capture_output=True, text=True, check=True)
        assert [stage["status"] for stage in json.loads(again.stdout)["stages"]] == ["cached"] * 9
        records = b"".join(s3.cat(s3.glob("bucket/store/**/*.json")).values()).decode()
    finally:
        moto.stop()

    url = f"http://127.0.0.1:{ui_port}"
    with started(podia_line("ui", "--port", ui_port, "--no-browser"), second, tmp_path / "ui"):
        tasks = wait_for(lambda: api(f"{url}/api", "task_runs/filter"))
        artifacts, logs = (api(f"{url}/api", f"{kind}/filter") for kind in ("artifacts", "logs"))
        assert [task["state_name"] for task in tasks] == ["Cached"] * 9
        assert SECRET not in log.read_text() + again.stderr + records + json.dumps([artifacts, logs])
        assert pictures_shown(url, [x for x in artifacts if x["key"] != "report"], tmp_path) == dict.fromkeys(
            STAGES[:-1], 1
        ) | {
            "ppd": 2,
            "finetune": 3,
            "export": 2,
        }


def pictures_shown(url, artifacts, folder):
    """How many pictures Chromium decodes on each artifact's page, with the bucket gone."""
    with browser_page() as (page, _, _):
        page.route("**/*", lambda route: route.continue_() if route.request.url.startswith(url) else route.abort())
        page.on("dialog", lambda dialog: pytest.fail("a prompt ran as code"))
        shown = {}
        for artifact in artifacts:
            page.goto(f"{url}/artifacts/artifact/{artifact['id']}")
            page.wait_for_selector("img[src^='data:image']")
            decode = "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
            shown[artifact["key"]] = sum(
                width > 50 for width in page.eval_on_selector_all("img[src^='data:image']", decode)
            )
        return shown


def states(url, **filters):
    return sorted((run["name"], run["state_name"]) for run in api(url, "flow_runs/filter", **filters))


def test_serve_deploys_each_prompt_and_runs_the_unscheduled_now(store, tmp_path):
    (tmp_path / "list.csv").write_text('prompt,cron\n"a/b <horse> $x",\na pig,0 2 1 1 *\n')
    port = free_port()
    line, url = (
        podia_line("serve", tmp_path / "list.csv", "--store", store, "--port", port, changes={}),
        f"http://127.0.0.1:{port}/api",
    )
    with started(line, environment(tmp_path / "prefect"), tmp_path / "log") as process:
        wait_for(lambda: ("a/b <horse> $x", "Completed") in states(url), pause=1)
        schedules = {
            d["name"].rpartition(" (")[0]: [s["schedule"]["cron"] for s in d["schedules"]]
            for d in api(url, "deployments/filter")
        }
        family = psutil.Process(process.pid).children(recursive=True)
    assert schedules == {"any prompt": [], "a b horse x": [], "a pig": ["0 2 1 1 *"]}
    assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family)


def test_killing_serve_ends_its_run_after_a_checkpoint(store, tmp_path):
    (tmp_path / "list.txt").write_text("a horse\na pig")
    line = podia_line(
        "serve", tmp_path / "list.txt", "--store", store, "--port", free_port(), changes={"finetune.kimg": 9}
    )
    with started(line, environment(tmp_path / "prefect"), tmp_path / "log") as process:
        wait_for(lambda: " left" in (tmp_path / "log").read_text(), pause=0.5)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), 150)
    assert len(family) >= 3 and list(store.glob("finetune/checkpoints/*/manifest.json"))
    assert [run.prompt for run in podia.resume(store=store, dry_run=True)] in (
        ["a horse", "a pig"],
        ["a pig", "a horse"],
    )


def test_a_worker_runs_a_schedule_and_retries_from_the_failed_stage(store, tmp_path):
    port, blocker = free_port(), store / "finetune"
    url, env = (
        f"http://127.0.0.1:{port}/api",
        environment(tmp_path / "prefect", PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS="1"),
    )
    client_env = env | {"PREFECT_API_URL": url, "PREFECT_WORKER_QUERY_SECONDS": "1"}
    project = yaml.safe_load((Path(__file__).parents[1] / "prefect.yaml").read_text())
    project["deployments"][1]["parameters"] |= {"prompt": "a pig", "settings": QUICK, "store": str(store)}
    shutil.rmtree(blocker)
    blocker.write_text("a file where a folder must go")

    def prefect(*arguments):
        subprocess.run(
            [BIN / "prefect", "--no-prompt", *arguments], env=client_env, cwd=tmp_path, check=True, capture_output=True
        )

    with started(podia_line("ui", "--port", port, "--no-browser"), env, tmp_path / "server"):
        template = ProcessWorker.get_default_base_job_template()
        wait_for(lambda: api(url, "work_pools/", name="podia", type="process", base_job_template=template))
        start = time.strftime("%Y%m%dT%H%M%S", time.gmtime(time.time() + 35))  # only now, however long the server took
        project["deployments"][1]["schedules"] = [{"rrule": f"DTSTART:{start}\nRRULE:FREQ=DAILY;COUNT=1"}]
        (tmp_path / "prefect.yaml").write_text(yaml.safe_dump(project))
        prefect("deploy", "--all")
        with started([BIN / "prefect", "worker", "start", "--pool=podia"], client_env, tmp_path / "worker"):
            wait_for(lambda: states(url) == [("a pig", "Failed")], pause=1)
            blocker.unlink()
            prefect("flow-run", "retry", api(url, "flow_runs/filter")[0]["id"])
            wait_for(lambda: states(url) == [("a pig", "Completed")], pause=1)
            tasks = wait_for(
                lambda: (
                    [t for t in api(url, "task_runs/filter") if t["name"] == "report" and t["end_time"]]
                    and api(url, "task_runs/filter", sort="EXPECTED_START_TIME_ASC")
                )
            )
    assert [task["state_name"] for task in tasks] == ["Cached"] * 4 + ["Completed", "Failed"] + ["Cached"] * 5 + [
        "Completed"
    ] * 4
