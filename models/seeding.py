"""Randomness that depends only on a seed and a name, never on what was drawn before."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor


def derive_seed(*names: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:7])


def stream(*names: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*names))


def row_streams(seed: int, purpose: str, rows: Iterable[int]) -> list[torch.Generator]:
    """One stream a row, so that a row is the same in any batch and after any resume."""
    return [stream(seed, purpose, row) for row in rows]


@contextmanager
def seeded(*names: int | str) -> Iterator[None]:
    """Seeds torch's global generators for the block, and gives the caller's CPU state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(*names))
        yield


def shuffled_rows(seed: int, step: int, batch: int, count: int) -> Tensor:
    """The rows [batch] of one training step. Every epoch visits each of `count` rows once."""
    positions = range(step * batch, (step + 1) * batch)
    return torch.stack([_epoch_order(seed, position // count, count)[position % count] for position in positions])


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> Tensor:
    return torch.randperm(count, generator=stream(seed, "epoch", epoch))
