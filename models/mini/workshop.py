"""What the builders of the mini models share: where to write, the pictures, and how to train."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from podia.models.devices import CPU, place
from podia.models.eg3d.layers import Conv, Dense, StyledConv
from podia.models.mini.photos import Photos, biased_photos
from podia.models.seeding import seeded
from podia.models.training import Descent, Trainer, warm_then_decay


@dataclass
class Workshop:
    out: Path  # the models' folder
    scratch: Path
    seed: int
    effort: float  # a factor on every count of pictures and steps
    train: Callable[[Trainer, int], object]

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.effort)

    def photos(
        self, name: str = "biased", make: Callable[[int], Photos] = biased_photos, count: int = 18_000
    ) -> Photos:
        """A set of pictures, rendered on first use."""
        path = self.scratch / f"{name}-{self.seed}-{self.scaled(count)}.safetensors"
        if not path.exists():
            with seeded(self.seed, name):
                save_file({key: value.contiguous() for key, value in vars(make(self.scaled(count))).items()}, path)
        return Photos(**load_file(path))

    def fit(self, module: nn.Module, loss: Callable[[], Tensor], steps: int, learning_rate: float) -> None:
        steps = self.scaled(steps)
        place(module, CPU).train().requires_grad_()
        self.train(Descent(module, loss, _optimisers(module, learning_rate), warm_then_decay(steps)), steps)
        module.eval().requires_grad_(False)


def _optimisers(module: nn.Module, learning_rate: float) -> list[Optimizer]:
    """Muon for hidden matrices, because it needs fewer samples than Adam, and Adam for the rest."""
    layers = [
        layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d | Conv | Dense | StyledConv)
    ]
    hidden = [layer.weight for layer in layers if min(layer.weight.shape[:2]) >= 16]
    rest = [parameter for parameter in module.parameters() if all(parameter is not weight for weight in hidden)]
    adam = torch.optim.Adam(rest, learning_rate, betas=(0.9, 0.99), fused=True)
    if not hidden:
        return [adam]

    # Muon takes only matrices. A channels-last kernel is one, seen through a view.
    matrices = [weight.detach().movedim(1, -1).view(len(weight), -1) for weight in hidden]

    def share_gradients(*_: object) -> None:
        for matrix, weight in zip(matrices, hidden, strict=True):
            matrix.grad = None if weight.grad is None else weight.grad.movedim(1, -1).flatten(1)

    muon = torch.optim.Muon(matrices, learning_rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw")
    muon.register_step_pre_hook(share_gradients)
    return [adam, muon]
