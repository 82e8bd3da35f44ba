"""A small discriminator of patches that knows where it is looking: in the picture, and on the head.

So an eye is real only in its place. Without that, eyes appear wherever they help.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, avg_pool2d, softplus
from torch.nn.utils.parametrizations import spectral_norm

from podia.models.metrics.detail import GRID, hessian

VIEW_CHANNELS, SURFACE_CHANNELS = 4, 17
MOST_ATTENTION = 20  # times the mean


class Head(nn.Module):
    """Judges a picture 18 pixels at a time, or an encoder's map three cells at a time."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        inputs = channels + VIEW_CHANNELS
        if channels == 3:
            convs = [nn.Conv2d(inputs, width // 2, 4, 2, 1), nn.Conv2d(width // 2, width, 4, 2, 1)]
        else:
            convs = [nn.Conv2d(inputs, width, 1)]
        self.convs = [spectral_norm(conv) for conv in (*convs, nn.Conv2d(width, width, 3, 1, 1))]
        self.trunk = nn.Sequential(*(layer for conv in self.convs for layer in (conv, nn.LeakyReLU(0.2))))
        self.anywhere, self.in_place = nn.Conv2d(width, 1, 1), nn.Conv2d(SURFACE_CHANNELS, width, 1)

    def forward(self, x: Tensor, cameras: Tensor, surface: Tensor) -> Tensor:
        """Logits [N, 1, h, w]. The place on the head enters by projection, as a class does in Miyato and Koyama."""
        features = self.trunk(torch.cat([x, _view_code(x, cameras)], 1))
        expected = self.in_place(adaptive_avg_pool2d(surface, features.shape[-1]))
        logits: Tensor = self.anywhere(features) + (features * expected).sum(1, keepdim=True)
        return logits.float()


class PatchDiscriminator(nn.Module):
    def __init__(self, channels: Sequence[int], width: int) -> None:
        """A head for each of several maps."""
        super().__init__()
        self.heads = nn.ModuleList(Head(count, width) for count in channels)
        self.eval()

    def forward(self, maps: Sequence[Tensor], cameras: Tensor, surface: Tensor) -> list[Tensor]:
        """Logits for each of the maps [N, C, H, W], given cameras [N, 25] and the renders' `surface_code`."""
        return [head(x, cameras, surface) for head, x in zip(self.heads, maps, strict=True)]

    @torch.no_grad()
    def update_norms(self) -> None:
        """One power iteration. Once a step and not once a call, so that splitting a batch changes nothing."""
        for conv in (conv for head in self.modules() if isinstance(head, Head) for conv in head.convs):
            _ = conv.train().weight
        self.eval()


def attention(real: Tensor, fake: Tensor, focus: float) -> Tensor:
    """Weights [N, 1, h, w] of about 1 on average, of which the share `focus` lies on either image's blobs.

    Eyes are a hundredth of a picture, and a verdict on all of it hardly depends on them.
    """
    either = avg_pool2d(_blobs(real).maximum(_blobs(fake.detach())), 3, 1, 1).square()
    return 1 - focus + focus * (either / (either.mean((1, 2, 3), keepdim=True) + 1e-12)).clamp_max(MOST_ATTENTION)


def looks_real_where(logits: Tensor, weights: Tensor) -> Tensor:
    """The non-saturating loss of logits [N, 1, H, W], under `attention`."""
    return (softplus(-logits) * adaptive_avg_pool2d(weights, logits.shape[-1])).mean()


def surface_code(points: Tensor, opacity: Tensor, box: float) -> Tensor:
    """Waves [N, 17, r, r] of the point [N, r * r, 3] that each ray meets. They are the same from any side."""
    x, y, _ = points.unflatten(1, opacity.shape[2:]).unbind(-1)
    phase = torch.stack([x.abs(), y, x.abs() + y, x.abs() - y], 1) * (4 * torch.pi / box)
    phase = torch.cat([phase, 2 * phase], 1)
    return opacity * torch.cat([phase.sin(), phase.cos(), torch.ones_like(opacity)], 1)


def _blobs(images: Tensor) -> Tensor:
    xx, xy, yy = hessian(images)
    return adaptive_avg_pool2d((xx * yy - xy.square()).relu(), GRID)


def _view_code(maps: Tensor, cameras: Tensor) -> Tensor:
    """[N, 4, H, W]: each pixel's x and y, and the camera's."""
    count, _, height, width = maps.shape
    identity = torch.eye(2, 3, device=maps.device).expand(count, 2, 3)
    pixel = 2 * affine_grid(identity, [count, 1, height, width], align_corners=False).movedim(-1, 1)
    camera = cameras[:, 3:8:4, None, None].expand(-1, -1, height, width)
    return torch.cat([pixel, camera], 1)
