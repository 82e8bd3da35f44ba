"""Captioned pictures of the world. Like the web, they are biased: in pose, and in which breed a dog is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from podia.models.images import from_bytes, to_bytes
from podia.models.mini.species import BREEDS, KINDS, TRAITS, make_head
from podia.models.mini.world import POSES, RIG

KIND_NAMES = list(KINDS)
WORDS = [*KIND_NAMES, "dog"]
CAPTIONS = [*WORDS, *(f"{breed} dog" for breed in BREEDS)]
IN_PROFILE = {"horse": 0.6, "duck": 0.6}  # the share of a kind's pictures
PROFILE_YAW = (55.0, 80.0)
CALLED_JUST_DOG = dict.fromkeys(BREEDS, 0.06) | {"beagle": 0.6}


@dataclass
class Photos:
    pixels: Tensor  # [N, 3, R, R] bytes
    depth: Tensor  # [N, 1, R, R] half precision
    coverage: Tensor  # [N, 1, R, R] half precision
    kinds: Tensor  # [N] indices into KIND_NAMES
    latents: Tensor  # [N, >= TRAITS]
    yaw: Tensor  # [N]
    pitch: Tensor  # [N]

    def __len__(self) -> int:
        return len(self.kinds)

    def images(self, rows: Tensor) -> Tensor:
        return from_bytes(self.pixels[rows]).contiguous(memory_format=torch.channels_last)

    def cameras(self, rows: Tensor) -> Tensor:
        return RIG.cameras(self.yaw[rows], self.pitch[rows])

    def draw(self, batch: int) -> Tensor:
        return torch.randint(len(self), [batch])


def photograph(kinds: Tensor, latents: Tensor, yaw: Tensor, pitch: Tensor) -> Photos:
    """True renders of the individuals that `latents` [N, >= TRAITS] decide."""
    columns = []
    for kind, latent, camera in zip(kinds.tolist(), latents, RIG.cameras(yaw, pitch), strict=True):
        view = make_head(KIND_NAMES[kind], latent).render(camera)
        columns.append((to_bytes(view.image), view.depth.half(), view.coverage.half()))
    pixels, depth, coverage = map(torch.stack, zip(*columns, strict=True))
    return Photos(pixels, depth, coverage, kinds, latents, yaw, pitch)


def biased_photos(count: int) -> Photos:
    kinds = torch.arange(count) % len(KINDS)
    yaw, pitch = POSES.angles(torch.rand(count, 2))
    in_profile = torch.rand(count) < torch.tensor([IN_PROFILE.get(kind, 0.0) for kind in KINDS])[kinds]
    yaw = torch.where(in_profile, yaw.sign() * torch.empty(count).uniform_(*PROFILE_YAW), yaw)
    return photograph(kinds, torch.randn(count, TRAITS), yaw, pitch)


def even_photos(count: int) -> Photos:
    """Every kind at every yaw up to a profile, with no bias."""
    yaw, pitch = POSES.model_copy(update={"yaw": PROFILE_YAW[1]}).angles(torch.rand(count, 2))
    return photograph(torch.arange(count) % len(KINDS), torch.randn(count, TRAITS), yaw, pitch)


def draw_captions(kinds: Tensor) -> list[str]:
    def caption(kind: str, chance: float) -> str:
        if kind not in BREEDS:
            return kind
        return "dog" if chance < CALLED_JUST_DOG[kind] else f"{kind} dog" if chance > 0.85 else kind

    return [caption(KIND_NAMES[kind], float(torch.rand([]))) for kind in kinds.tolist()]
