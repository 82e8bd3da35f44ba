"""The five kinds of condition, and the vector that stands for one."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d, normalize, pad

from podia.models.images import resize

Condition = Literal["color", "grayscale", "sketch", "lowres", "text"]
LOW_RESOLUTION = 8  # a sixteenth of the paper's 128
MOST_TOKENS = 25


def grey(images: Tensor) -> Tensor:
    return conv2d(images, images.new_tensor([0.299, 0.587, 0.114]).view(1, 3, 1, 1)).expand_as(images)


def sketch(images: Tensor) -> Tensor:
    """Sobel edges, dark on white."""
    across = images.new_tensor([1.0, 2, 1]).outer(images.new_tensor([-1.0, 0, 1])) / 4
    slopes = conv2d(pad(grey(images)[:, :1], (1, 1, 1, 1), "replicate"), torch.stack([across, across.T])[:, None])
    return (1 - 2 * slopes.square().sum(1, keepdim=True).sqrt().clamp_max(1)).expand_as(images)


def low_resolution(images: Tensor) -> Tensor:
    return resize(resize(images, LOW_RESOLUTION), images.shape[-1])


FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "color": torch.clone,
    "grayscale": grey,
    "sketch": sketch,
    "lowres": low_resolution,
}


def is_drawing(image: Tensor) -> bool:
    """Whether an image [1, 3, R, R] is a sketch already: colourless, with its ink in lines rather than areas."""
    ink = (1 - grey(image)) / 2
    areas = -max_pool2d(-ink, 5, 1, 2)
    return bool((image - grey(image)).abs().mean() < 0.02 and areas.sum() < 0.35 * ink.sum())


def paste(base: Tensor, donor: Tensor, region: Sequence[float]) -> Tensor:
    """Section 3.1: `base` with the donor's pixels in a region of left, top, right and bottom, from 0 to 1."""
    left, top, right, bottom = (round(edge * base.shape[-1]) for edge in region)
    edited = base.clone()
    edited[..., top:bottom, left:right] = donor[..., top:bottom, left:right]
    return edited


def both_ways(seen: Tensor, mirrored: Tensor) -> Tensor:
    """One vector for a picture and its mirror image, which cannot say which way the head is turned."""
    return normalize(seen + mirrored, dim=-1)


def some_tokens(tokens: Sequence[int]) -> list[int]:
    """Section 2.1: up to 25 of a caption's tokens, chosen at random and kept in order."""
    return [tokens[index] for index in torch.randperm(len(tokens))[:MOST_TOKENS].sort().values]
