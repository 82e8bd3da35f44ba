"""Updates of weights that do not depend on how a batch is split over memory and ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from podia.models.devices import Batch, mixed_precision
from podia.models.eg3d.discriminator import MicroBatch, micro_batches
from podia.models.team import Team

Loss = Callable[[MicroBatch], Tensor]  # the mean over those rows


@dataclass
class Accumulator:
    batch: int
    micro_batch: Batch  # its least size is that of a group, which is never split
    team: Team
    device: torch.device

    def descend(self, optimisers: Sequence[Optimizer], loss: Loss, interval: int = 1) -> Tensor:
        """One update on the mean of `loss` over the batch, scaled by a lazy loss's `interval`. Returns that mean."""
        mean = self.micro_batch.fit(partial(self._accumulate, optimisers, loss, interval))
        weights = [weight for optimiser in optimisers for group in optimiser.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        self.team.add_up([mean, *gradients])
        for gradient in gradients:
            gradient.nan_to_num_(0, 1e5, -1e5)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        return mean

    def _accumulate(self, optimisers: Sequence[Optimizer], loss: Loss, interval: int, size: int) -> Tensor:
        for optimiser in optimisers:
            optimiser.zero_grad()
        mean = torch.zeros([], device=self.device)
        for part in micro_batches(self.batch, self.micro_batch.least, size, self.team):
            with mixed_precision(self.device):
                share = loss(part) * (len(part) / self.batch)
            (share * interval).backward()
            mean += share.detach()
        return mean


@torch.no_grad()
def update_ema(ema: nn.Module, network: nn.Module, batch: int, half_life_kimg: float) -> None:
    weight = 1 - 0.5 ** (batch / (1000 * half_life_kimg))
    torch._foreach_lerp_(list(ema.parameters()), list(network.parameters()), weight)


def freeze_styles(generator: nn.Module) -> None:
    """The mapping network, and each layer's affine."""
    for name, parameter in generator.named_parameters():
        if ".mapping." in name or ".affine." in name:
            parameter.requires_grad_(False)
