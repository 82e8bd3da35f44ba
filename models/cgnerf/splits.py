"""Train, validation and test sets with no picture, or copy of one, in two of them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from podia.errors import InputError
from podia.models.seeding import derive_seed

SPLITS = ("train", "validation", "test")
THUMBNAIL = 16
SAME_PICTURE = 2.5  # grey levels, as the root mean square between thumbnails: JPEG stays below it


def thumbnails(pixels: Tensor) -> Tensor:
    """[N, 3 * 16 * 16] from bytes [N, 3, R, R]."""
    return adaptive_avg_pool2d(pixels.float() - 128, THUMBNAIL).flatten(1)


def first_copies(small: Tensor) -> list[int]:
    """The rows that repeat no earlier one. Only pictures of about the same brightness are compared."""
    limit = SAME_PICTURE * small.shape[1] ** 0.5
    along, order = (small.sum(1) / small.shape[1] ** 0.5).sort()
    repeats = torch.zeros(len(small), dtype=torch.bool, device=small.device)
    for rows, places in zip(order.split(1024), along.split(1024), strict=True):
        near = order[(along > places[0] - limit) & (along < places[-1] + limit)]
        repeats[rows] = ((torch.cdist(small[rows], small[near]) < limit) & (near < rows[:, None])).any(1)
    return (~repeats).nonzero()[:, 0].tolist()


def split(rows: Sequence[int], groups: Sequence[str], held_out: float, seed: int) -> dict[str, list[int]]:
    """Whole groups fill the test set, then validation, then training. A row with no group is its own."""
    members = defaultdict(list)
    for row in rows:
        members[groups[row] or row].append(row)
    waiting, wanted = sorted(members, key=lambda group: derive_seed(seed, group)), max(2, held_out * len(rows))
    sets: dict[str, list[int]] = {name: [] for name in SPLITS}
    for group in waiting:
        sets[next((name for name in ("test", "validation") if len(sets[name]) < wanted), "train")] += members[group]
    if len(sets["train"]) < 2:
        raise InputError(f"{len(rows)} different pictures in {len(members)} groups are too few to split three ways.")
    return {name: sorted(chosen) for name, chosen in sets.items()}
