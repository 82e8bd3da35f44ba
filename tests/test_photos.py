"""Pictures with no cameras, and the fast recipe from end to end."""

from pathlib import Path

import pytest
import torch
from helpers import QUICK, true_heads

import podia
from podia.models.cameras import angles_of
from podia.models.fit.trainer import Fitter
from podia.models.images import to_pictures
from podia.storage.collections import Collection

SETTINGS = QUICK | {"cameras.renders": 40}
OFFLINE = {"models.features": "mini", "models.perceptual": "mini"}

pytestmark = pytest.mark.usefixtures("prefect_server")


def folder_of(images, folder):
    folder.mkdir()
    for number, picture in enumerate(to_pictures(images)):
        picture.save(folder / f"{number:03d}.png")
    return folder


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, prefect_server):
    home, (images, yaw) = tmp_path_factory.mktemp("photos"), true_heads("wolf", 50)
    options = {"dataset": folder_of(images, home / "wolves"), "store": home / "store"}
    return podia.adapt("my own wolves", preset="photos", settings=SETTINGS | OFFLINE, **options), options, yaw


def test_a_folder_of_pictures_becomes_a_generator_meshes_and_a_report(adapted):
    result, options, _ = adapted
    assert [stage.name for stage in result.stages] == ["dataset", "cameras", "finetune", "export", "evaluate", "report"]
    assert all(Path(place).exists() for place in (result.generator, result.report, *result.meshes))
    assert not any("non-commercial" in licence for licence in result.licences)
    assert [run.status for run in podia.runs(options["store"])] == ["finished"]
    assert {stage.status for stage in podia.resume(result.run, store=options["store"])[0].stages} == {"cached"}


def test_hidden_cameras_are_found_within_six_degrees(adapted, tmp_path):
    result, options, yaw = adapted
    found = Collection(podia.export_dataset(result.run, tmp_path / "out", store=options["store"])).cameras
    errors = angles_of(torch.tensor(list(found.values()))) - torch.stack([yaw, 0 * yaw], 1)
    assert errors.norm(dim=1).mean() < 6
    assert not any("hardly vary" in problem for problem in result.metrics["problems"])


def test_frontal_pictures_are_said_to_be_so_and_minis_judges_stay_out(tmp_path, caplog):
    pictures = folder_of(true_heads("pig", 50, yaw=0.0)[0], tmp_path / "pigs")
    settings = SETTINGS | {"deliver": False}
    result = podia.adapt("a pig", preset="mini", dataset=pictures, settings=settings, store=tmp_path / "store")
    assert "hardly vary in pose" in " ".join(result.metrics["problems"]) and "hardly vary" in caplog.text
    assert not any(map(result.metrics.get, ("right_species", "shape_error", "yaw_error_deg", "text_match")))
    assert not {"judge", "clip"} & result.metrics["protocol"].keys()


def test_the_preset_asks_for_pictures(tmp_path):
    with pytest.raises(podia.InputError, match="Give their folder with --dataset"):
        podia.adapt("a cat", preset="photos", store=tmp_path)


def test_two_ranks_fit_as_one_does(adapted, monkeypatch):
    """The stage itself fails unless the ranks end with equal weights."""
    result, options, _ = adapted
    sizes, step = [], Fitter.step
    monkeypatch.setattr(Fitter, "step", lambda self, index: sizes.append(self.team.size) or step(self, index))
    settings = SETTINGS | OFFLINE | {"scale.ranks": 2}
    again = podia.adapt("my own wolves", preset="photos", settings=settings, force=["finetune"], **options)
    assert sizes == [2, 2] and again.stages[2].figures == pytest.approx(result.stages[2].figures, rel=0.02)
