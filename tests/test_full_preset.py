"""Every stage at the published sizes, from a stand-in hub with the published layouts. Fits in 24 GiB of memory."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import trimesh
from helpers import run_podia, serving, set_options
from hub import hub_handler
from PIL import Image
from published import write_diffusion, write_snapshot
from reference import PUBLISHED

import podia
from podia.bench.weights import write_encoders
from podia.presets import read_settings

TINY_COUNTS = {
    "render.count": 2,
    "pairs.count": 1,
    "pairs.source.translations": 1,
    "pairs.other.translations": 1,
    "pairs.sampling.steps": 2,
    "ppd.epochs": 0.5,
    "ppd.batch": 1,
    "synthesize.count": 2,
    "synthesize.sampling.steps": 3,
    "synthesize.sampling.eta": 0.5,
    "finetune.kimg": 0.002,
    "finetune.batch": 2,
    "export.seeds": [0],
    "export.frames": 1,
    "export.mesh.resolution": 64,
    "evaluate.count": 8,
    "evaluate.probe": 2,
    "evaluate.shapes": 1,
    "batch.diffusion": 1,
    "batch.render": 1,
}


@pytest.mark.slow
def test_full_preset_runs_on_the_published_architectures(tmp_path):
    torch.manual_seed(0)
    table = read_settings("full")
    words = re.findall("[a-z]+", f"{table['pairs']} horse".lower())
    repositories, downloads, settings = {}, [], dict(TINY_COUNTS)
    for role in ("general", "depth_guided"):
        repositories[table["models"][role].partition("@")[0]] = tmp_path / role
        write_diffusion(tmp_path / role, role == "depth_guided", words)
    for role, case in (("source", "full-ffhq"), ("other", "full-afhq")):
        settings[f"models.{role}"] = location = table["models"][role].partition("#")[
            0
        ]  # random weights have another checksum
        owner, name, file = location.removeprefix("hf://").split("/", 2)
        repositories[f"{owner}/{name}"] = tmp_path / "eg3d"
        write_snapshot(tmp_path / "eg3d" / file, PUBLISHED[case][0])

    for role, folder in write_encoders(tmp_path).items():
        repositories[table["models"][role].partition("@")[0]] = Path(folder)
        (Path(folder) / "pytorch_model.bin").write_bytes(b"not to be downloaded")

    with serving(hub_handler(repositories, downloads)) as endpoint:
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        arguments = (
            "adapt",
            "a horse",
            "--device=cpu",
            "--store",
            tmp_path / "store",
            "--json",
            *set_options(settings),
        )
        run = run_podia(*arguments, env=environment)
    assert run.returncode == 0, run.stderr
    print(run.stderr)

    result = json.loads(run.stdout)
    assert [stage["status"] for stage in result["stages"]] == ["ran"] * 9
    assert result["texts"] == ["a FHD photo of a face of a horse"]
    assert result["stages"][4]["figures"]["ppd_timesteps"] == [666]
    assert result["stages"][4]["figures"]["sd_timesteps"] == [333]
    assert any("non-commercial" in licence for licence in result["licences"])
    assert all(
        name.endswith((".json", ".txt", ".fp16.safetensors", ".pkl")) or name == "model.safetensors"
        for name in downloads
    )
    assert podia.load_generator(result["generator"]).config == PUBLISHED["full-ffhq"][0]
    assert Image.open(result["contact_sheet"]).height == 512
    assert len(trimesh.load_mesh(Path(result["meshes"][0])).faces) > 100
