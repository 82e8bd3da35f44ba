"""Pictures taken while a trainer runs. They are one of its parts, so a resumed run keeps the earlier ones."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from podia.models.images import resize
from podia.models.training import ALBUM, Parts, Trainer

PAGES = 8
SIZE = 96


class Album(nn.Module):
    def __init__(self, trainer: Trainer, steps: int, photograph: Callable[[], Tensor]) -> None:
        """`photograph` gives images [K, 3, R, R], and is called at even intervals up to the last step."""
        super().__init__()
        self.trainer, self.photograph = trainer, photograph
        self.due = sorted({math.ceil(steps * (page + 1) / PAGES) - 1 for page in range(PAGES)})
        self.pages = nn.Buffer(resize(photograph(), SIZE).cpu().repeat(1 + len(self.due), 1, 1, 1, 1))

    @property
    def parts(self) -> Parts:
        return {**self.trainer.parts, ALBUM: self}

    def step(self, index: int) -> Mapping[str, Tensor]:
        losses = self.trainer.step(index)
        if index in self.due:
            self.pages[1 + self.due.index(index)] = resize(self.photograph(), SIZE)
        return losses
