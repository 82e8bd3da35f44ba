"""Training on several devices. Every rank draws the whole batch and computes on its share, so the maths is the same."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor

from podia.errors import PodiaError

BUCKET = 2**25  # numbers in one exchange


@dataclass(frozen=True)
class Team:
    """With a size above 1, torch.distributed's default group must be this team."""

    rank: int = 0
    size: int = 1

    def share(self, count: int) -> range:
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def add_up(self, tensors: Iterable[Tensor | None]) -> None:
        """Replaces each with its sum over the ranks."""
        waiting = [tensor for tensor in tensors if tensor is not None] if self.size > 1 else []
        while waiting:
            bucket = [waiting.pop()]
            while waiting and sum(map(Tensor.numel, bucket)) < BUCKET:
                bucket.append(waiting.pop())
            distributed.all_reduce(flat := torch.cat([tensor.flatten() for tensor in bucket]))
            for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def require_agreement(self, weights: Iterable[Tensor]) -> None:
        if self.size > 1:
            sums = torch.stack([weight.detach().sum(dtype=torch.float64) for weight in weights])
            distributed.all_reduce(extremes := torch.stack([sums, -sums]), distributed.ReduceOp.MAX)
            if not torch.equal(extremes[0], -extremes[1]):
                raise PodiaError("The ranks ended with different weights. Train on one kind of GPU, or on one rank.")


ALONE = Team()
