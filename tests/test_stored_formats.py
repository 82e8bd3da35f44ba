"""What was stored in format 1 opens in every later release. Never regenerate data/store-v1."""

from pathlib import Path

import numpy as np
import pytest
import torch

from podia.flows.request import Request
from podia.models.files import Snapshot
from podia.models.images import to_pictures
from podia.models.training import load_checkpoint
from podia.models.views import render_seeds
from podia.storage.checkpoints import StoredCheckpoints
from podia.storage.manifest import Spec
from podia.storage.runs import records, summaries
from podia.storage.shards import read_shard
from podia.storage.store import Store

STORE = Store(str(Path(__file__).parent / "data" / "store-v1"))
SPEC = Spec(stage="sample", version=1, config={"text": "a horse"}, inputs={"generator": "0123"})


def test_a_stored_generator_still_renders_its_stored_image():
    files = STORE.find(SPEC).files
    (row,) = read_shard(STORE.read(files["rows-00000.parquet"]))
    with STORE.local_copy(files) as folder:
        generator, discriminator = Snapshot(folder).generator(), Snapshot(folder).discriminator()
    (picture,) = to_pictures(render_seeds(generator, [row["seed"]], torch.tensor([row["camera"]])))
    assert np.abs(np.asarray(picture, int) - np.asarray(row["image"])).max() <= 1
    assert discriminator.config.resolution == 16


def test_a_stored_checkpoint_still_resumes():
    layer = torch.nn.Linear(1, 1, bias=False)
    adam = torch.optim.Adam(layer.parameters())
    step, history = StoredCheckpoints(STORE, SPEC).load(
        lambda path: load_checkpoint(path, {"layer": layer, "adam": adam})
    )
    # One step of Adam at rate 0.5 from a weight of 2, on a gradient of 4.
    assert (step, history) == (1, {"loss": [4.0]})
    assert (layer.weight.item(), adam.state[layer.weight]["exp_avg"].item()) == pytest.approx((1.5, 0.4))


def test_a_stored_run_is_still_listed_and_can_be_asked_for_again():
    (run,), (record,) = summaries(STORE), records(STORE)
    assert (run.id, run.status, run.stages[0].status) == (record.id, "unfinished", "pending")
    assert (run.method, run.options["finetune.kimg"], run.options["preset"]) == ("podia", 2, "mini")
    request = Request.model_validate(record.request)
    assert (request.id, request.texts(), request.recipe().finetune.kimg) == (record.id, ["pug", "husky"], 2)
