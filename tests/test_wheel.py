"""The wheel, used from a folder that has a models/ and a flows/ of its own."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import QUICK, run_podia, set_options

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_only_podia_and_runs_the_demo(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "podia-*", "*.egg-info", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"podia"}
        wheel.extractall(tmp_path / "site")

    for name in ("models", "flows"):
        (tmp_path / "project" / name).mkdir(parents=True)
        (tmp_path / "project" / name / "__init__.py").write_text("raise ImportError('the project is not podia')")
    options = {"cwd": tmp_path / "project", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = subprocess.check_output(
        [sys.executable, "-c", "import podia.storage as s; print(s.__file__)"], text=True, **options
    )
    assert where.startswith(str(tmp_path / "site"))
    run = run_podia(
        "adapt", "a horse", "--preset=mini", "--store=store", "--out=out", "--json", *set_options(QUICK), **options
    )
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["meshes"] == [str(tmp_path / "project" / "out" / "seed0000.glb")]
