"""The stages, through Prefect and the store."""

import asyncio
import gc
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
import yaml
from diffusers import StableDiffusionDepth2ImgPipeline
from helpers import MINI, QUICK
from PIL import Image
from prefect import get_client
from prefect.client.schemas.sorting import FlowRunSort
from prefect.flows import load_flow_from_entrypoint
from safetensors.torch import load_file, save_file

import podia
from podia.models.cameras import Rig
from podia.models.eg3d.generator import Generator
from podia.models.files import save_network
from podia.storage.shards import read_shard
from podia.storage.store import Store
from podia.tasks.evaluate import evaluate

STAGES = ["render", "depth", "pairs", "ppd", "synthesize", "finetune", "export", "evaluate", "report"]

pytestmark = pytest.mark.usefixtures("prefect_server")


def adapt(store, prompt="a horse", changes=None, **options):
    return podia.adapt(prompt, preset="mini", settings=QUICK | (changes or {}), store=store, **options)


def ran(result):
    return [stage.name for stage in result.stages if stage.status == "ran"]


def files(result, name):
    entry = Path(result.stages[STAGES.index(name)].uri)
    return {
        name: entry.parents[1] / file["path"]
        for name, file in json.loads((entry / "manifest.json").read_text())["files"].items()
    }


def rows(result, name):
    return [
        row
        for path in files(result, name).values()
        if path.suffix == ".parquet"
        for row in read_shard(path.read_bytes())
    ]


def last_run():
    """The task states and artifacts of the latest flow run."""
    with get_client(sync_client=True) as client:
        (run,) = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
        states = {
            task.name: task.state.name
            for task in client.read_task_runs(limit=200, sort="EXPECTED_START_TIME_DESC")
            if task.flow_run_id == run.id
        }
        artifacts = {
            item.key: item.data
            for item in client.read_artifacts(limit=200, sort="CREATED_DESC")
            if item.flow_run_id == run.id
        }
    return states, artifacts


@pytest.fixture(scope="module")
def first(tmp_path_factory, prefect_server):
    store = tmp_path_factory.mktemp("store")
    return store, adapt(store, out=tmp_path_factory.mktemp("out")), last_run()


@pytest.fixture
def store(first, tmp_path):
    """A copy at another address, which no key may notice."""
    return shutil.copytree(first[0], tmp_path / "store")


def test_a_first_run_makes_everything(first):
    _, result, (states, artifacts) = first
    assert ran(result) == STAGES
    assert states == dict.fromkeys(STAGES, "Completed")
    assert all("](data:image/jpeg;base64," in artifacts[name] for name in STAGES[:-1])
    assert "| pairs | 36 |" in artifacts["pairs"]
    assert Image.open(result.turntable).n_frames == 2
    assert Image.open(result.contact_sheet).size == (8 * 128, 128)
    assert len(trimesh.load_mesh(result.meshes[0]).faces) > 1000 and Path(result.report).exists()
    before, after = (
        podia.load_generator(name).get_parameter("decoder.net.0.weight") for name in ("mini", result.generator)
    )
    assert not torch.equal(before, after)


def test_datasets_keep_their_cameras_and_cover_the_four_strategies(first):
    sources, targets = rows(first[1], "render"), rows(first[1], "synthesize")
    assert [row["camera"] for row in targets] == [row["camera"] for row in sources]
    torch.testing.assert_close(
        torch.tensor([sources[3]["camera"]]), Rig().cameras(sources[3]["yaw"], sources[3]["pitch"])
    )
    texts = Counter(row["text"] for row in rows(first[1], "pairs"))
    assert texts["human"] == texts["cat"] == 4 and texts["monkey"] and texts["pig"] and not texts["horse"]


def test_identity_mixing_shows_another_person(first):
    mixed = read_shard(files(first[1], "pairs")["source-00000.parquet"].read_bytes())
    for target, source in zip(mixed, rows(first[1], "render"), strict=False):
        assert np.abs(np.asarray(target["image"], int) - np.asarray(source["image"])).mean() > 1


def test_ppd_opens_in_diffusers(first):
    folder = files(first[1], "ppd")["model_index.json"].parent
    pipeline = StableDiffusionDepth2ImgPipeline.from_pretrained(folder, torch_dtype=torch.float32)
    assert pipeline("horse", rows(first[1], "render")[0]["image"], num_inference_steps=3).images[0].size == (64, 64)


def test_a_second_run_is_cached_whatever_the_batch_sizes(store):
    assert ran(adapt(store, changes={"batch.diffusion": 1})) == []
    states, artifacts = last_run()
    assert states == dict.fromkeys(STAGES, "Cached")
    assert sorted(artifacts) == sorted(STAGES)


def test_another_prompt_reuses_the_first_four_stages(store):
    result = adapt(store, "a dog", subclasses=["a pug", "a husky"])
    assert ran(result) == STAGES[4:]
    assert Counter(row["text"] for row in rows(result, "synthesize")) == {"pug": 3, "husky": 3}


def test_a_dry_run_lists_and_writes_nothing(store):
    before = sorted(store.rglob("*"))
    assert [stage.status for stage in adapt(store, "a pig", dry_run=True).stages] == ["cached"] * 4 + ["pending"] * 5
    assert sorted(store.rglob("*")) == before


def test_a_preview_stops_before_training(store):
    result = adapt(store, "a pig", preview=True)
    assert [stage.name for stage in result.stages] == STAGES[:5]
    assert result.generator is None and Image.open(result.preview).size == (6 * 128, 2 * 128)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_a_damaged_shard_is_made_again_and_changes_nothing_after_it(store, damage):
    shard = files(adapt(store, dry_run=True), "pairs")["other-00000.parquet"]
    whole = shard.read_bytes()
    damage(shard)
    assert ran(adapt(store)) == ["pairs"]
    assert shard.read_bytes() == whole


def test_forcing_a_stage_gives_the_same_bytes(store):
    assert ran(adapt(store, force=["ppd", "finetune"])) == ["ppd", "finetune"]


def test_the_batch_size_leaves_ppds_preview_alone(store, first):
    again = adapt(store, changes={"batch.diffusion": 3}, force=["ppd"], preview=True)
    before, after = (np.asarray(Image.open(files(result, "ppd")["preview.png"]), int) for result in (first[1], again))
    assert np.abs(before - after).max() <= 2


def test_more_rows_reuse_shards_and_the_batch_size_leaves_rows_alone(store, first):
    fewer = adapt(store, changes={"render.count": 101}, preview=True)
    shard = files(fewer, "render")["rows-00000.parquet"]
    written = shard.stat().st_mtime_ns
    more = adapt(store, changes={"render.count": 105, "batch.render": 3}, preview=True)
    assert ran(more) == ["render", "depth"]
    assert files(more, "render")["rows-00000.parquet"] == shard and shard.stat().st_mtime_ns == written
    alone, among_others = (np.asarray(rows(result, "render")[100]["image"], int) for result in (fewer, more))
    assert np.abs(alone - among_others).max() <= 1


def test_a_model_replaced_under_the_same_name_is_noticed(store, tmp_path):
    changes = {"models.other": str(shutil.copytree(MINI / "cat", tmp_path / "cat"))}
    assert {stage.status for stage in adapt(store, changes=changes, dry_run=True).stages} == {"cached"}
    save_network(podia.load_generator("mini"), tmp_path / "cat")
    assert [stage.status for stage in adapt(store, changes=changes, dry_run=True).stages] == ["cached"] * 2 + [
        "pending"
    ] * 7


@pytest.mark.parametrize("learning_rate", [0.1, 1, 1e12])  # the losses stay finite at the first two
def test_a_diverged_run_fails_exports_nothing_and_frees_its_models(store, learning_rate):
    def generators():
        gc.collect()
        return sum(type(thing) is Generator for thing in gc.get_objects())

    alive = generators()
    with pytest.raises(podia.DivergedError, match="The finetune stage failed") as failure:
        adapt(store, changes={"finetune.learning_rate": learning_rate, "finetune.kimg": 0.04})
    assert generators() == alive, failure
    assert last_run()[0] == dict.fromkeys(STAGES[:5], "Cached") | {"finetune": "Failed"}
    assert len(list((store / "export").iterdir())) == len(list((store / "finetune").glob("*/manifest.json"))) == 1


def test_a_nan_image_never_reaches_a_dataset(tmp_path):
    folder = shutil.copytree(MINI / "diffusion", tmp_path / "diffusion")
    name = "vae/diffusion_pytorch_model.safetensors"
    save_file(
        load_file(MINI / "diffusion" / name) | {"decoder.conv_out.bias": torch.full([3], torch.nan)}, folder / name
    )
    with pytest.raises(podia.DivergedError, match=r"The pairs stage failed.*NaN"):
        adapt(tmp_path / "store", changes={"models.general": str(folder)})
    assert not list((tmp_path / "store").rglob("*translation*")) and not (tmp_path / "store" / "ppd").exists()


def test_without_a_surface_the_other_results_are_kept(store):
    result = adapt(store, changes={"export.mesh.level": 1e6})
    assert result.meshes == [] and Path(result.turntable).exists()
    assert re.search("the density runs from .* to", result.stages[STAGES.index("export")].figures["problems"][0])


def test_a_store_that_is_not_a_folder_gives_the_same_results(first, tmp_path):
    result = adapt("memory://podia-store", out=tmp_path)
    assert Path(result.meshes[0]).read_bytes() == Path(first[1].meshes[0]).read_bytes()
    assert podia.load_generator(adapt("memory://podia-store", dry_run=True).generator).config.z_dim == 16


def test_a_stages_address_stands_for_its_generator_which_keeps_the_sources_settings(first, tmp_path):
    store = Store(f"memory://{tmp_path.name}")
    store.fs.put(entry := first[1].stages[5].uri, store.root, recursive=True)
    expected = load_file(files(first[1], "finetune")["generator.safetensors"])["decoder.net.0.weight"]
    for address in (entry, store.uri()):
        generator = podia.load_generator(address)
        assert torch.equal(generator.state_dict()["decoder.net.0.weight"], expected)
        assert generator.config == podia.load_generator("mini").config


def test_a_deployment_refuses_a_relative_store(monkeypatch):
    monkeypatch.setenv("PREFECT__RUNTIME__DEPLOYMENT__ID", "0")
    with pytest.raises(podia.InputError, match="relative path"):
        adapt("store", dry_run=True)


def test_the_deployments_name_a_flow_that_takes_their_parameters(store):
    deployments = yaml.safe_load((Path(__file__).parents[1] / "prefect.yaml").read_text())["deployments"]
    flows = {item["name"]: (load_flow_from_entrypoint(item["entrypoint"]), item["parameters"]) for item in deployments}
    assert flows["full"][0].validate_parameters(flows["full"][1])["preset"] == "full"
    flow, parameters = flows["mini"]
    assert [output.status for output in flow(**parameters, settings=QUICK, store=str(store))] == ["cached"] * 9


def test_resuming_a_finished_run_only_copies_although_its_keys_have_changed(first, store, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "version", 0)
    before = Store(str(store)).sizes()
    (result,) = podia.resume(first[1].run, store=store, out=tmp_path / "out")
    assert ran(result) == [] and result.metrics == first[1].metrics and Store(str(store)).sizes() == before
    assert Path(result.report).read_bytes() == Path(first[1].report).read_bytes()


def test_a_run_works_under_a_running_event_loop_and_will_not_mix_results(first, store):
    async def as_in_jupyter():
        return adapt(store)

    assert ran(asyncio.run(as_in_jupyter())) == []
    with pytest.raises(podia.InputError, match="holds another result"):
        adapt(store, "a pig", out=Path(first[1].report).parent)
