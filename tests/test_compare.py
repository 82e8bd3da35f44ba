"""Every method through the flow, and what `compare` and `adapt` leave for people."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, browser_page, set_options
from PIL import Image
from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter

import podia
from podia.cli import main
from podia.flows.diagram import outline
from podia.flows.methods import METHODS
from podia.flows.request import Request
from podia.storage.collections import Collection

PROMPT = "=1+1 <script>alert(1)</script> <b>horse</b>"
SETTINGS = QUICK | {"render.count": 8, "datid3d.synthesize.count": 6, "datid3d.reconstructor.epochs": 1}
SETTINGS |= {f"{name}.{key}": 2 for name in ("nada", "hyperdomainnet", "styleganfusion") for key in ("steps", "batch")}
SETTINGS |= {"instance.count": 8, "instance.epochs": 1}

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture(scope="module")
def compared(tmp_path_factory, prefect_server):
    store, out = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("out")
    return store, podia.compare([PROMPT], preset="mini", settings=SETTINGS, store=store, out=out)


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_method_gets_a_row_and_shares_what_it_can(compared):
    _, result = compared
    assert [row["method"] for row in result.rows] == list(METHODS)
    assert all(
        0 <= row["text_match"] <= 1 and row["shape_error"] > 0 and row["yaw_error_deg"] > 0 for row in result.rows
    )
    ran = {run.method: [stage.name for stage in run.stages if stage.status == "ran"] for run in result.runs}
    assert ran["sd"] == ran["dgd"] == ran["ppd"] == ["synthesize", "finetune", "evaluate"]
    assert ran["datid3d"] == ["synthesize", "reconstructor", "filter", "finetune", "evaluate"]
    assert ran["styleganfusion"] == ["styleganfusion", "evaluate"]
    assert result.runs[1].metrics["protocol"]["count"] == 8
    assert [row["prompt"] for row in read(result.table)] == [f"'{PROMPT}"] * 9
    assert Image.open(result.figures[0]).height == 9 * 128


def test_the_uis_table_holds_the_prompt_as_it_was_typed(compared):
    with get_client(sync_client=True) as client:
        tables = client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": ["compare-table"]}))
    assert compared[1].rows in [json.loads(table.data) for table in tables]


def test_the_ablation_differs_only_in_who_takes_which_steps(compared):
    figures = {
        run.method: stage.figures for run in compared[1].runs for stage in run.stages if stage.name == "synthesize"
    }
    guided = {name: figures[name]["ppd_timesteps"] for name in ("sd", "podia", "dgd", "ppd")}
    assert guided == {"sd": [], "podia": [999, 749], "dgd": [999, 749, 500, 250], "ppd": [999, 749, 500, 250]}


def test_a_method_fetches_only_the_models_that_it_uses():
    roles = {role for used in outline(Request(prompt="a horse", settings={"method": "nada"})).values() for role in used}
    assert roles == {"source", "other", "clip", "features", "pose", "judge"}


def test_the_study_is_blind_and_its_votes_are_averaged(compared, tmp_path):
    (sheet, blank), key = (
        sorted(compared[1].study),
        {row["method"]: row["label"] for row in read(compared[1].study_key)},
    )
    page = Path(sheet).read_text()
    assert page.count("<h2>") == 8 and not any(f">{method}" in page or method in str(read(blank)) for method in key)
    assert [row["label"] for row in read(blank)] == list(key.values()) and list(key) != list(METHODS[1:])
    (tmp_path / "a.csv").write_text(f"label,realism,depth\n{key['podia']},5,\n{key['nada']},2,1\n")
    (tmp_path / "b.csv").write_text(f"My votes\r\nRealism;Label\r\n\r\n4;{key['podia'].lower()}\r\n", "utf-8-sig")
    scores = {
        row["method"]: row for row in podia.votes(compared[1].study_key, [tmp_path / "a.csv", tmp_path / "b.csv"])
    }
    assert (scores["podia"]["realism"], scores["podia"]["depth"], scores["nada"]["votes"]) == (4.5, None, 2)
    for row, message in (
        (f"{key['sd']},6", "line 2: realism cannot be '6'"),
        ("AAA,3", "'AAA' is not in"),
        ("", "no votes"),
    ):
        (tmp_path / "a.csv").write_text(f"label,realism\n{row}\n")
        with pytest.raises(podia.InputError, match=message):
            podia.votes(compared[1].study_key, [tmp_path / "a.csv"])


def test_a_failed_method_is_named_and_the_others_are_kept(compared, capsys):
    arguments = ["compare", PROMPT, "--method=nada", "--method=sd", "--preset=mini", f"--store={compared[0]}", "--json"]
    assert main([*arguments, *set_options(SETTINGS | {"nada.learning_rate": 1e30})]) == 1
    source, nada, sd = json.loads(capsys.readouterr().out)["rows"]
    assert (
        "diverged" in nada["error"]
        and sd["shape_error"] == compared[1].rows[2]["shape_error"]
        and source["method"] == "source"
    )


def test_the_report_opens_offline_shows_the_prompt_as_text_and_turns_its_mesh(compared):
    result = podia.adapt(PROMPT, preset="mini", settings=SETTINGS, store=compared[0])
    with browser_page() as (page, requests, errors):
        page.goto(Path(result.report).as_uri())
        assert page.inner_text("h1") == PROMPT and page.locator("b").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        meanings = page.locator("td.note").all_inner_texts()
        assert len(meanings) == 18 and all(meanings)
        page.frame_locator("iframe").locator("canvas").hover()
        page.wait_for_timeout(1000)
        before, box = page.locator("iframe").screenshot(), page.locator("iframe").bounding_box()
        page.mouse.down()
        page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + box["height"] / 2, steps=3)
        page.mouse.up()
        page.wait_for_timeout(500)
        assert page.locator("iframe").screenshot() != before
    assert (requests, errors) == ([], [])


def test_a_picked_look_tunes_both_models_on_the_previews_targets(compared):
    result = podia.adapt("a horse", instance=2, preview=True, preset="mini", settings=SETTINGS, store=compared[0])
    figures = {stage.name: stage.figures for stage in result.stages}
    assert list(figures)[4:] == ["candidates", "tune-guide", "tune-general", "synthesize"]
    assert figures["tune-general"]["pairs"] == 16 and figures["synthesize"]["texts"] == ["horse sks"]


def test_export_then_import_keeps_pixels_and_cameras_and_can_be_trained_on(compared, tmp_path):
    store, run = shutil.copytree(compared[0], tmp_path / "store"), compared[1].runs[1]
    first = Collection(podia.export_dataset(run.run, tmp_path / "targets.zip", store=store))
    entry = podia.import_dataset(first.path, store=store)
    second = Collection(podia.export_dataset(entry.uri, tmp_path / "again", store=store))
    assert len(first.pictures) == 6 and second.cameras == first.cameras and second.details() == first.details()
    assert all(np.array_equal(first.photo(name), second.photo(name)) for name in first.pictures)
    tuned = podia.adapt(
        "a horse", dataset=entry.uri, preset="mini", settings=SETTINGS | {"deliver": False}, store=store
    )
    weights = [Path(result.generator, "generator.safetensors") for result in (tuned, run)]
    assert [stage.name for stage in tuned.stages] == ["finetune", "evaluate"]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    with pytest.raises(podia.InputError, match="already exists"):
        podia.export_dataset(entry.uri, tmp_path / "again", store=store)
    with pytest.raises(podia.InputError, match="Several runs"):
        podia.export_dataset(PROMPT, tmp_path / "other", store=store)
