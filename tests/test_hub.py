"""Hub repositories that are gated, withdrawn, offline or cut off, and `podia doctor`, against a stand-in hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import MINI, run_podia, serving, set_options
from hub import hub_handler

from podia.cli import main

FETCH = """
import sys, time
from podia.errors import InputError
from podia.storage import sources
time.sleep = lambda seconds: None
try:
    print((sources.fetch(sys.argv[1], {"": True}) / "model.safetensors").stat().st_size)
except InputError as error:
    print(error)
"""
SIZE = str((MINI / "clip" / "model.safetensors").stat().st_size)


@pytest.fixture
def hub(tmp_path):
    pickled = shutil.copytree(MINI / "clip", tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    repositories = dict.fromkeys(["lab/open", "lab/gated", "lab/flaky"], MINI / "clip")
    repositories |= {"lab/pickled": pickled, "lab/sd": MINI / "diffusion"}
    with serving(hub_handler(repositories, downloads := [], ["lab/gated"], broken := ["lab/flaky"])) as endpoint:
        settings = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        yield os.environ | settings, downloads, broken


def fetch(location, environment):
    return subprocess.run(
        [sys.executable, "-c", FETCH, location], env=environment, capture_output=True, text=True
    ).stdout.strip()


def test_each_refusal_names_its_cure_and_a_download_serves_offline(hub):
    environment, offline = hub[0], hub[0] | {"HF_HUB_OFFLINE": "1"}
    assert "hf auth login" in fetch("lab/gated", environment)
    assert "withdrawn or mistyped" in fetch("lab/gone", environment)
    assert "HF_HUB_OFFLINE is set" in fetch("lab/open", offline)
    assert fetch("lab/open", environment) == fetch("lab/open", offline) == SIZE


def test_a_download_that_breaks_off_is_never_used_and_is_finished_later(hub):
    environment, _, broken = hub
    assert "Cannot get lab/flaky" in fetch("lab/flaky", environment)
    broken.clear()
    assert fetch("lab/flaky", environment) == SIZE


def test_doctor_checks_everything_and_downloads_nothing(hub, tmp_path):
    environment, downloads, _ = hub
    fetch("lab/open", environment)
    downloads.clear()
    models = {
        "clip": "lab/open",
        "general": "lab/sd",
        "pose": "lab/gated",
        "features": "lab/pickled",
        "other": "no.pkl",
    }
    options = set_options({f"models.{role}": location for role, location in models.items()})
    run = run_podia("doctor", "--preset=mini", "--json", f"--store={__file__}", *options, env=environment)
    checks = {check["name"]: check for check in json.loads(run.stdout)["checks"]}
    failures = {
        "store": "--store",
        "models.other": "no file",
        "models.features": "no *.safetensors",
        "models.pose": "gated",
    }
    assert [name for name, check in checks.items() if not check["ok"]] == list(failures) and run.returncode == 2
    assert all(words in checks[name]["detail"] for name, words in failures.items())
    assert checks["models.clip"]["detail"] == "downloaded" and "to be downloaded" in checks["models.general"]["detail"]
    assert downloads == []


def test_doctor_passes_mini(tmp_path, capsys):
    assert main(["doctor", "--preset=mini", f"--store={tmp_path}"]) == 0
    assert capsys.readouterr().out.count("ok ") == 11
