"""Whether renders have the targets' small features, such as eyes and nostrils, in the targets' places."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from podia.models.images import resize

SIZE, GRID = 64, 16


def hessian(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The second derivatives xx, xy and yy [N, 1, SIZE, SIZE] of the brightness of images [N, 3, R, R]."""
    down, across = torch.gradient(resize(images, SIZE).mean(1, keepdim=True), dim=(2, 3))
    (yy, xy), (xx,) = torch.gradient(down, dim=(2, 3)), torch.gradient(across, dim=3)
    return xx, xy, yy


def spots(images: Tensor) -> Tensor:
    """How strongly each cell [N, GRID, GRID] holds a spot: the lesser curvature, which an outline or a streak lacks."""
    xx, xy, yy = hessian(images)
    lesser = ((xx + yy).abs() - (xx - yy).hypot(2 * xy)).relu() / 2
    return adaptive_avg_pool2d(lesser**3, GRID)[:, 0]


def detail(real: Tensor, made: Tensor, yaw: Tensor) -> float:
    """From 0 to 1: the overlap of the mean `spots` of targets and of renders from their cameras, at yaws [N].

    Views from the left, the front and the right are kept apart, or one eye could stand in for both.
    """
    shared = either = 0.0
    for rows in yaw.argsort().tensor_split(min(3, len(yaw))):
        one, other = (avg_pool2d(x[rows].mean(0, keepdim=True), 2, 1) for x in (real, made))
        shared += float(one.minimum(other).sum())
        either += float(one.maximum(other).sum())
    return shared / max(either, 1e-20)
