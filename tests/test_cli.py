"""The command line as users call it."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from helpers import MINI, QUICK, run_podia, serving, set_options
from hub import hub_handler
from PIL import Image
from reference import read, values

from podia import load_generator
from podia.cli import main
from podia.models.cameras import Rig


@pytest.fixture
def bad_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "foreign.pkl").write_bytes(pickle.dumps({"G_ema": os.getcwd}))
    (tmp_path / "page.pkl").write_text("<html>Not found</html>")
    (tmp_path / "cut.pkl").write_bytes(pickle.dumps({"G_ema": bytes(1000)})[:500])
    (tmp_path / "far.json").write_text(json.dumps(Rig(radius=4).cameras()[0].tolist()))
    (tmp_path / "huge").write_bytes(b" " * 2**23)
    weights = shutil.copytree(MINI / "diffusion", tmp_path / "cut") / "unet" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])


ADAPT = ["adapt", "--preset=mini", "--store=store"]


@pytest.mark.usefixtures("bad_files")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*ADAPT, ""], "empty"),
        ([*ADAPT, "a horse " + "very " * 80], "too long for the text encoder"),
        ([*ADAPT, "horse cat pig dog wolf duck bear"], "the text encoder reads 8"),
        ([*ADAPT, "a teapot"], "They know: human"),
        ([*ADAPT, "a horse", "--set=finetune.kimgg=1"], "Did you mean 'finetune.kimg'"),
        ([*ADAPT, "a horse", "--set=finetune.batch=10"], "multiple of 4"),
        ([*ADAPT, "a horse", "--set=synthesize.sampling.return_step=1"], "return_step is 1"),
        (
            [*ADAPT, "a horse", "--set=models.other=missing.pkl"],
            "models.other: There is no file or folder 'missing.pkl'",
        ),
        ([*ADAPT, "a horse", "--set=models.source=foreign.pkl"], "getcwd"),
        ([*ADAPT, "a horse", "--set=models.source=page.pkl"], "web page"),
        ([*ADAPT, "a horse", "--set=models.source=cut.pkl"], "cut off"),
        ([*ADAPT, "a horse", "--set=models.general=cut"], "cut off"),
        ([*ADAPT, "a horse", f"--set=models.general={MINI / 'depth-diffusion'}"], "not a plain text-to-image"),
        ([*ADAPT, "a horse", "--force=trian"], "no stage 'trian'"),
        ([*ADAPT, "a horse", "--device=cuda"], "no device 'cuda'"),
        ([*ADAPT, "a horse", "--config=missing.toml"], "missing.toml"),
        ([*ADAPT, "a horse", "--config=huge"], "larger than 1 MiB"),
        (["batch", "huge", "--preset=mini"], "larger than 4 MiB"),
        (["render", "mini", "--camera=huge", "--out=out"], "larger than 1 MiB"),
        ([*ADAPT, "a horse", "--out=page.pkl"], "Cannot make the folder"),
        (["adapt", "a horse", "--preset=mini", "--store=page.pkl/store"], "Cannot write to the store"),
        (["adapt", "a horse", "--preset=tiny"], "Choose from: full, mini"),
        (["adapt", "a horse", "--store=store"], "--preset mini"),
        (["render", "missing", "--out=out"], "no file or folder"),
        (["render", "mini", "--camera=far.json", "--out=out"], "The camera is 4 from the origin"),
        (["render", "mini", "--seeds=4294967296", "--out=out"], "A seed must be"),
        (["render", "mini", "--yaw=left", "--out=out"], "--yaw"),
        ([*ADAPT, "a horse", "--method=dreamfusion"], "Choose from: source, podia"),
        ([*ADAPT, "a horse", "--method=nada", "--preview"], "makes no targets"),
        ([*ADAPT, "a human", "--method=nada"], "they must differ"),
        ([*ADAPT, "a horse", "--method=nada", "--set=nada.trains=nothing"], "finds none"),
        ([*ADAPT, "a horse", "--instance=9"], "instance.pick cannot be 9"),
        ([*ADAPT, "a horse", "--dataset=missing.zip"], "is no folder or zip"),
        ([*ADAPT, "a horse", "--dataset=page.pkl"], "nor a whole zip"),
        ([*ADAPT, "a horse", f"--set=models.clip={MINI / 'diffusion' / 'text_encoder'}"], "Only CLIP"),
        (["compare", "a horse", "a teapot", "--preset=mini", "--store=store"], "They know: human"),
        (["video", "mini", "--out=out/film.avi"], "no video format"),
        (["video", "mini", "--frames=0", "--out=out"], "frames cannot be 0"),
        (["invert", "page.pkl", "--generator=mini", "--out=out"], "not a picture"),
        (["cgnerf", "train", "mini", "--store=store"], "--preset mini"),
        (["cgnerf", "train", "mini", "--preset=mini", "--condition=depth", "--store=store"], "cannot be 'depth'"),
        (["cgnerf", "train", "mini", "--preset=mini", "--force=dataset", "--store=store"], "Choose from: world, split"),
        (["cgnerf", "sample", "mini", "--out=out"], "Give one condition"),
        (["cgnerf", "sample", "mini", "--text=a teapot", "--out=out"], "They know: human"),
        (["mesh", "mini", "--format=stl", "--texture", "--out=out"], "glb or obj"),
        (["mesh", "mini", "--format=fbx", "--out=out"], "no mesh format"),
        (["mesh", "mini", "--resolution=5000", "--out=out"], "1024"),
        (["mesh", "mini", "--resolution=16", "--level=1e9", "--out=out"], "the density runs from"),
    ],
)
def test_a_mistake_is_one_line_and_comes_before_any_work(arguments, message, capsys, tmp_path):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err and len(printed.err.splitlines()) == 1 and not printed.out
    assert not list(tmp_path.glob("store/*")) and not list(tmp_path.glob("out/*"))


def test_adapt_with_models_from_a_hub_and_no_prefect_server(tmp_path):
    general, downloads = shutil.copytree(MINI / "diffusion", tmp_path / "general"), []
    shutil.copy(
        general / "unet" / "diffusion_pytorch_model.safetensors",
        general / "unet" / "diffusion_pytorch_model.fp16.safetensors",
    )
    (general / "unet" / "diffusion_pytorch_model.bin").touch()
    arguments = ["adapt", "a horse", "--preset=mini", "--store", tmp_path / "store", "--json", *set_options(QUICK)]
    with serving(hub_handler({"someone/general": general}, downloads)) as endpoint:
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        missing = run_podia(*arguments, "--set=models.general=someone/withdrawn", env=environment)
        run = run_podia(*arguments, "--set=models.general=someone/general", env=environment)

    assert missing.returncode == 2 and "models.general: Cannot get someone/withdrawn" in missing.stderr
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    assert run.stderr.startswith("Downloading someone/general\n")
    result = json.loads(run.stdout)
    assert result["prompt"] == "a horse" and [stage["status"] for stage in result["stages"]] == ["ran"] * 9
    assert result["meshes"][0].endswith("seed0000.glb")
    assert sorted(name for name in downloads if name.startswith("unet/d")) == [
        "unet/diffusion_pytorch_model.fp16.safetensors"
    ]


def test_render_takes_a_pickle_and_both_cameras(tmp_path):
    expected = values("small-fixed-planes")
    (tmp_path / "model.pkl").write_bytes(read("small-fixed-planes.pkl"))
    (tmp_path / "camera.json").write_text(json.dumps(expected["c_render"][1].tolist()))
    (tmp_path / "condition.json").write_text(json.dumps(expected["c_cond"][1].tolist()))
    cameras = [f"--{name}={tmp_path / name}.json" for name in ("camera", "condition")]
    assert (
        main(["render", str(tmp_path / "model.pkl"), "--seeds=1", "--truncation=1", *cameras, f"--out={tmp_path}"]) == 0
    )

    generator = load_generator(tmp_path / "model.pkl")
    image = generator(expected["w_untruncated"][1:, None].expand(-1, 14, -1), expected["c_render"][1:]).image[0]
    pixels = np.floor(np.clip(127.5 * image.permute(1, 2, 0).numpy() + 128, 0, 255))
    assert np.abs(np.asarray(Image.open(tmp_path / "seed0001.png")) - pixels).max() <= 1


def test_render_is_the_same_every_time(tmp_path, capsys):
    for name, seeds in (("first", "0-2,7"), ("second", "7")):
        assert main(["render", "mini", "--seeds", seeds, "--yaw", "-20", "--out", str(tmp_path / name), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["images"][-1] == str(tmp_path / name / "seed0007.png")
    assert sorted(path.name for path in (tmp_path / "first").iterdir()) == [
        f"seed000{seed}.png" for seed in (0, 1, 2, 7)
    ]
    assert (tmp_path / "first" / "seed0007.png").read_bytes() == (tmp_path / "second" / "seed0007.png").read_bytes()


def test_the_humans_mesh_has_its_shirt_below_and_its_nose_in_front(tmp_path):
    assert main(["mesh", "mini", "--format=PLY", "--resolution=64", "--out", str(tmp_path)]) == 0
    mesh = trimesh.load_mesh(tmp_path / "seed0000.ply")
    red, _, blue = mesh.visual.vertex_colors[mesh.vertices[:, 1] < -0.22, :3].mean(0)
    assert blue > 1.5 * red and mesh.volume > 0
    np.testing.assert_allclose(mesh.vertices[mesh.vertices[:, 2].argmax()], (0, -0.01, 0.21), atol=0.04)


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [("--help", "torch"), ("render mini --out=.", "prefect"), ("mesh mini --resolution=16 --out=.", "prefect")],
)
def test_commands_import_only_what_they_need(tmp_path, command, unwanted):
    code = (
        f"import sys, podia.cli; assert podia.cli.main({command.split()}) == 0; assert {unwanted!r} not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).returncode == 0
