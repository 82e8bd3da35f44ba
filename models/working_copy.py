"""Mixed-precision training without autocast's kernel for every weight, every gradient and every norm."""

import copy
from typing import Any

import torch
from torch import nn


class WorkingCopy:
    """A module's weights in the precision that it computes in, while optimisers update the originals.

    In the originals' own precision it is the originals, and costs nothing.
    """

    def __init__(self, original: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        self.original, self.masters, self.is_separate = original, list(original.parameters()), dtype != torch.float32
        self.weights = [nn.Parameter(x.detach().to(dtype)) for x in self.masters] if self.is_separate else self.masters
        for master in self.masters if self.is_separate else ():
            master.grad = torch.zeros_like(master)

    def module(self) -> Any:
        """A new module like the original, on these weights."""
        return copy.deepcopy(self.original, dict(zip(map(id, self.masters), self.weights, strict=True)))

    @torch.no_grad()
    def refresh(self) -> None:
        """Takes the originals' values, and forgets the last gradients."""
        for weight in self.weights:
            weight.grad = None
        if self.is_separate:
            torch._foreach_copy_(list(self.weights), list(self.masters))

    def hand_back_gradients(self) -> None:
        if self.is_separate:
            pairs = zip(self.masters, self.weights, strict=True)
            gradients: list[Any] = [(master.grad, own.grad) for master, own in pairs if own.grad is not None]
            torch._foreach_copy_([master for master, _ in gradients], [own for _, own in gradients])
