"""Work in the background, and batches that shrink: neither may lose, repeat or change a row."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_finetune import finetuner, state

from podia import PodiaError
from podia.models.devices import CPU, Batch
from podia.models.training import train
from podia.storage.background import Background, read_ahead
from podia.storage.manifest import Spec
from podia.storage.store import Store
from podia.tasks.job import Job
from podia.tasks.references import BatchSizes


def out_of_memory_above(limit, rows):
    if rows > limit:
        raise torch.OutOfMemoryError


@given(st.integers(1, 100), st.integers(1, 40), st.lists(st.integers(1, 40), min_size=1))
def test_a_shrinking_batch_visits_each_row_once(count, size, limits):
    free = iter(limits * count * 10)

    def work(part):
        rows = range(count)[part]
        out_of_memory_above(next(free), len(rows))
        return rows

    assert [row for rows in Batch(size).over(count, work) for row in rows] == list(range(count))


def test_too_little_memory_for_one_row_is_said_plainly():
    with pytest.raises(PodiaError, match="too little free memory"):
        Batch(8).fit(lambda size: out_of_memory_above(0, size))


@pytest.mark.parametrize("failing_call", [0, 1, 4, 5])
def test_running_out_of_memory_in_mid_step_changes_nothing(failing_call):
    roomy, cramped, calls = finetuner(4, batch=16), finetuner(8, batch=16), iter(range(1000))
    for trainer in (roomy, cramped):
        trainer.generator_adam.param_groups[0]["eps"] = trainer.discriminator_adam.param_groups[0]["eps"] = 1e-2
    cramped.discriminator.register_forward_hook(lambda *_: out_of_memory_above(0, next(calls) == failing_call))
    expected, actual = train(roomy, 2, seed=0), train(cramped, 2, seed=0)
    assert cramped.micro_batch.size == 4
    torch.testing.assert_close((actual, state(cramped)["ada"]), (expected, state(roomy)["ada"]), atol=1e-3, rtol=0)


def test_reading_ahead_keeps_the_order_and_stays_one_item_ahead():
    made = []
    for item in read_ahead(made.append(n) or n for n in (0, None, 2, 3)):
        assert len(made) <= made.index(item) + 2
    assert made == [0, None, 2, 3] == list(read_ahead(made))


def test_a_failure_in_the_background_is_raised():
    with pytest.raises(ZeroDivisionError), Background(2) as background:
        background.start(divmod, 1, 0)


def test_shards_are_written_while_later_rows_are_made_and_survive_their_failure(tmp_path):
    spec, started, asked = Spec(stage="rows", version=1, config={}), threading.Event(), []

    def job():
        return Job(Store(str(tmp_path / "store")), spec, CPU, BatchSizes(render=100), False, tmp_path)

    def failing(ids):
        if ids.start:
            started.set()
            raise KeyboardInterrupt
        return ({"overlapped": started.wait(10)} for _ in ids)

    with pytest.raises(KeyboardInterrupt):
        job().make_rows(150, "render", failing)
    made = job().make_rows(150, "render", lambda ids: asked.append(ids) or [{"overlapped": False}] * len(ids))
    assert asked == [range(100, 150)]
    assert [row["overlapped"] for rows in job().read(made.files) for row in rows] == [True] * 100 + [False] * 50
