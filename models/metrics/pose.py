"""Pose without a face detector: ridge regression on an encoder's patches, fitted on renders with known cameras."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from podia.models.encoders import Encoder

GRID = 4
RIDGE = 0.03  # of the features' mean squared length


class PoseProbe:
    """Yaw is read from what a mirror changes and pitch from what it keeps, so no species has a yaw of its own."""

    def __init__(self, encoder: Encoder, examples: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`examples` are batches of images [N, 3, R, R] with their yaw and pitch [N, 2]."""
        self.encoder = encoder
        batches = [(self._features(images), angles) for images, angles in examples]
        features, angles = torch.cat([x for x, _ in batches], 1), torch.cat([y for _, y in batches])
        self.centre = features.mean(1, keepdim=True) * features.new_tensor([0, 1])[:, None, None]
        features = features - self.centre
        gram = (features @ features.mT).double()
        gram.diagonal(0, 1, 2).add_(RIDGE * gram.diagonal(0, 1, 2).mean(1, keepdim=True) + 1e-9)
        self.weights = features.mT @ torch.linalg.solve(gram, angles.T[..., None].to(gram)).float()

    def __call__(self, images: Tensor) -> Tensor:
        """Yaw and pitch [N, 2], in degrees."""
        return ((self._features(images) - self.centre) @ self.weights)[..., 0].T.cpu()

    @torch.no_grad()
    def _features(self, images: Tensor) -> Tensor:
        """[2, N, D]: the odd part, and the even part."""
        seen, mirrored = (
            normalize(adaptive_avg_pool2d(self.encoder(x)[1][-1].float(), GRID)).flatten(1)
            for x in (images, images.flip(3))
        )
        return torch.stack([seen - mirrored, seen + mirrored])
