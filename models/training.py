"""The one training loop. Each step reseeds from its number, so a resumed run equals an unbroken one."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from podia.errors import DivergedError, InputError
from podia.models.replay import Replay
from podia.models.seeding import seeded
from podia.models.team import ALONE, Team

CHECKPOINT_FORMAT = "1"
CHECKPOINT_SECONDS = 120.0
CHECKPOINT_SHARE = 0.05  # of the running time, at most
LARGEST_LOSS = 1e6  # healthy losses are near 1, and a run that has blown up can stay finite
WARM_UP = 0.03
ALBUM = "album"
STEPS_PER_CHECK = 16  # reading a loss waits for the device

T = TypeVar("T")
History = dict[str, list[float]]  # each loss's values, in order
Parts = Mapping[str, nn.Module | Optimizer]


class Trainer(Protocol):
    @property
    def parts(self) -> Parts:
        """Everything that training changes."""

    def step(self, index: int) -> Mapping[str, Tensor]:
        """Takes one step, drawing from torch's global generators, and returns scalar losses."""


class Checkpoints(Protocol):
    def load(self, read: Callable[[Path], T]) -> T | None:
        """Reads the latest checkpoint, if there is one."""

    def save(self, write: Callable[[Path], None]) -> None:
        """Keeps the file that `write` makes as the latest checkpoint."""


def train(
    trainer: Trainer,
    steps: int,
    seed: int,
    checkpoints: Checkpoints | None = None,
    progress: Callable[[int], None] = lambda done: None,
    stopping: Callable[[], bool] = lambda: False,
) -> History:
    """Runs `trainer` up to step `steps`, from the latest checkpoint if there is one.

    Once `stopping`, it saves a checkpoint and returns early.
    """
    resumed = checkpoints.load(lambda path: load_checkpoint(path, trainer.parts)) if checkpoints else None
    done, history = resumed or (0, {})
    unread: list[tuple[str, Tensor]] = []
    save_at = time.monotonic() + CHECKPOINT_SECONDS
    progress(done)
    stopped = False
    while done < steps and not stopped:
        with seeded(seed, "step", done):
            unread += [(name, loss.detach()) for name, loss in trainer.step(done).items()]
        done += 1
        stopped = stopping()
        due = stopped or time.monotonic() >= save_at
        if due or done == steps or done % STEPS_PER_CHECK == 0:
            _record(unread, history, done)
        if due and checkpoints:
            started = time.monotonic()
            checkpoints.save(lambda path, done=done: save_checkpoint(path, trainer.parts, done, history))  # type: ignore[misc]
            save_at = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - started) / CHECKPOINT_SHARE)
        progress(done)
    return history


def _record(unread: list[tuple[str, Tensor]], history: History, step: int) -> None:
    for name, loss in unread:
        if not abs(value := float(loss)) < LARGEST_LOSS:
            raise DivergedError(f"Training diverged by step {step}: {name} is {value:.3g}. Try a lower learning_rate.")
        history.setdefault(name, []).append(value)
    unread.clear()


def save_checkpoint(path: Path, parts: Parts, step: int, history: History) -> None:
    tensors = {f"history/{name}": torch.tensor(values, dtype=torch.float64) for name, values in history.items()}
    for part_name, part in parts.items():
        state = part.state_dict()
        if isinstance(part, Optimizer):
            state = {f"{i}.{name}": value for i, slots in state["state"].items() for name, value in slots.items()}
        tensors |= {f"{part_name}/{name}": value.contiguous().cpu() for name, value in state.items()}
    save_file(tensors, path, {"format": CHECKPOINT_FORMAT, "step": str(step)})


def load_checkpoint(path: Path, parts: Parts) -> tuple[int, History]:
    """Fills `parts` in place, and returns the number of steps taken and their losses."""
    with safe_open(path, "pt") as file:
        if (version := file.metadata()["format"]) != CHECKPOINT_FORMAT:
            raise InputError(f"A checkpoint in the store has format {version}, which needs a newer podia.")
        names = file.keys()

        def group(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}

        for name, part in parts.items():
            if isinstance(part, nn.Module):
                part.load_state_dict(group(f"{name}/"), strict=name != ALBUM)  # which a checkpoint need not have
            else:
                _load_optimiser(part, group(f"{name}/"))
        return int(file.metadata()["step"]), {name: values.tolist() for name, values in group("history/").items()}


def _load_optimiser(optimiser: Optimizer, tensors: dict[str, Tensor]) -> None:
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        index, name = key.split(".")
        # Fused optimisers walk raw memory, so a moment must be laid out as its parameter is.
        restored = value.clone() if name == "step" else torch.empty_like(parameters[int(index)]).copy_(value)
        state.setdefault(int(index), {})[name] = restored
    optimiser.load_state_dict({"state": state, "param_groups": optimiser.state_dict()["param_groups"]})


def warm_then_decay(steps: int, warm_up: float = WARM_UP) -> Callable[[int], float]:
    """A factor on the learning rate: up over the first part of the run, level, then down over the last 60%."""
    return lambda index: min((index + 1) / math.ceil(warm_up * steps), 1.0, (steps - index) / (0.6 * steps))


def scale_rate(optimiser: Optimizer, factor: float) -> None:
    """Sets the learning rate to `factor` times the one that the optimiser was made with."""
    for group in optimiser.param_groups:
        group["lr"] = optimiser.defaults["lr"] * factor


class Descent:
    """Trains one module on one loss, of the tensors that `draw` gives for each step. On a GPU they must be all that
    the loss depends on, because its kernels are replayed. In a team, the ranks' losses add up to the whole."""

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., Tensor],
        optimisers: Sequence[Optimizer],
        schedule: Callable[[int], float] = lambda index: 1.0,
        draw: Callable[[int], Sequence[Tensor]] = lambda index: (),
        team: Team = ALONE,
    ) -> None:
        def differentiate(*batch: Tensor) -> Tensor:
            module.zero_grad()
            (value := loss(*batch)).backward()
            return value.detach()

        def combine(value: Tensor) -> Tensor:
            team.add_up([value, *(weight.grad for weight in module.parameters())])
            nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
            return value

        self.module, self.optimisers, self.schedule, self.draw = module, optimisers, schedule, draw
        self.differentiate: Callable[..., Tensor] = Replay(lambda *batch: combine(differentiate(*batch)))
        if team.size > 1:  # exchanges stay out of the recording
            own = Replay(differentiate)
            self.differentiate = lambda *batch: combine(own(*batch))

    @property
    def parts(self) -> Parts:
        return {"module": self.module} | {f"optimiser{i}": optimiser for i, optimiser in enumerate(self.optimisers)}

    def step(self, index: int) -> dict[str, Tensor]:
        loss = self.differentiate(*self.draw(index))
        for optimiser in self.optimisers:
            scale_rate(optimiser, self.schedule(index))
            optimiser.step()
        return {"loss": loss}
