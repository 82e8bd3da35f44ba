"""`podia bench` on mini, with little work in each row. What it measures is no business of a test."""

import json

import pytest
import torch
from helpers import QUICK, run_podia, set_options

from podia.bench import rows, timing
from podia.cli import main


@pytest.fixture
def little_work(monkeypatch):
    for name, count in {"RENDERED": 8, "TRANSLATED": 4, "STEPS": 1, "SHORT_TARGETS": 2, "SHORT_STEPS": 1}.items():
        monkeypatch.setattr(rows, name, count)
    for module in (rows, timing):
        monkeypatch.setattr(module, "WARM_STEPS", 1)


def test_a_row_alone_leaves_the_other_keys_null(little_work, capsys):
    assert main(["bench", "mesh", "--preset=mini", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [key for key in rows.KEYS if results[key] is not None] == ["mesh_s"]
    assert results["device"].startswith("cpu") and results["mesh_faces"] > 10_000


def test_every_row_runs_and_the_prompt_adds_what_was_left_out(little_work, monkeypatch, capfd):
    small_export = {key: value for key, value in QUICK.items() if key.startswith(("export.", "evaluate."))}
    run = rows.subprocess.run
    monkeypatch.setattr(
        rows.subprocess, "run", lambda line, **options: run(line + set_options(small_export), **options)
    )
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **options: None)  # minutes on a CPU, and not our code
    assert main(["bench", "--preset=mini", "--json"]) == 0
    printed = capfd.readouterr()
    results = json.loads(printed.out)
    assert [key for key in rows.KEYS if results[key] is None] == ["finetune_peak_gib"]
    assert len([key for key in results if key.endswith("_diffusers")]) == 4 and results["cgnerf_s_per_step_plain"]
    assert printed.err.count("ppd: cached") == printed.err.count("export: done") == 2
    left_out = 598 * results["translate_s_per_image"] + 29.996 * results["finetune_s_per_kimg"]
    assert 60 * results["prompt_minutes"] >= 0.999 * (results["short_prompt_s"] + left_out)
    fast = 598 * results["translate_s_per_image"] + 2.99 * results["fast_s_per_kimg"]
    assert 60 * results["fast_prompt_minutes"] >= 0.999 * (results["short_prompt_s"] + fast)
    shared = 0.5 * 1400 * results["translate_s_per_image"] + 4 * 1800 / results["ppd_images_per_s"]
    assert 60 * (results["first_prompt_minutes"] - results["prompt_minutes"]) >= results["compile_s"] + shared


def test_mistakes():
    for arguments, message in ((["warp"], "There is no row 'warp'"), ([], "needs a GPU")):
        run = run_podia("bench", *arguments)
        assert (run.returncode, run.stderr.count("\n")) == (2, 1) and message in run.stderr
