"""Whether renders have the targets' small features, such as eyes and nostrils, in the targets' places."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from podia.models.images import resize

SIZE, GRID = 64, 16


def spots(images: Tensor) -> Tensor:
    """How strongly each cell [N, GRID, GRID] of images [N, 3, R, R] holds a spot.

    It is the determinant of the Hessian, which is zero along an outline or a streak.
    """
    grey = resize(images, SIZE).mean(1, keepdim=True)
    down, across = torch.gradient(grey, dim=(2, 3))
    (yy, yx), (xx,) = torch.gradient(down, dim=(2, 3)), torch.gradient(across, dim=3)
    return adaptive_avg_pool2d((xx * yy - yx.square()).relu(), GRID)[:, 0]


def detail(real: Tensor, made: Tensor, yaw: Tensor) -> float:
    """From 0 to 1: the overlap of the mean `spots` of targets and of renders from their cameras, at yaws [N].

    Views from the left, the front and the right are kept apart, or one eye could stand in for both.
    """
    shared = either = 0.0
    for rows in yaw.argsort().tensor_split(min(3, len(yaw))):
        one, other = (avg_pool2d(x[rows].mean(0, keepdim=True), 2, 1).square() for x in (real, made))
        shared += float(one.minimum(other).sum())
        either += float(one.maximum(other).sum())
    return shared / max(either, 1e-20)
