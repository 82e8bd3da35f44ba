"""MiDaS depth (supplement C.3): relative inverse depth, so near is large."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import DPTForDepthEstimation, DPTImageProcessor

from podia.errors import DivergedError
from podia.models.devices import mixed_precision, upload
from podia.models.pretrained import load_pretrained

_WHITE = 2**16 - 1


class DepthEstimator:
    """The depth network that comes in a depth-guided diffusers folder."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.network = load_pretrained(DPTForDepthEstimation, folder / "depth_estimator", device)
        self.processor = DPTImageProcessor.from_pretrained(folder / "feature_extractor", local_files_only=True)
        self.device = device

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Inverse depth [N, 1, h, w], at the network's own size, of bytes [N, 3, H, W]."""
        inputs = self.processor(images=list(pixels), return_tensors="pt").pixel_values
        with mixed_precision(self.device):
            depth: Tensor = self.network(upload(inputs, self.device)).predicted_depth[:, None].float()
        if not depth.isfinite().all():
            raise DivergedError("The depth network produced NaN or infinite values.")
        return depth


def _stretch(depth: Tensor) -> Tensor:
    """Each map [N, 1, h, w] stretched to [0, 1]. A flat one becomes zeros."""
    low, high = depth.amin((1, 2, 3), keepdim=True), depth.amax((1, 2, 3), keepdim=True)
    return (depth - low) / (high - low).clamp_min(1e-12)


def depth_condition(depth: Tensor, size: int) -> Tensor:
    """The UNet's extra channel [N, 1, size, size], from -1 (far) to 1 (near). Resizing comes first, as in training."""
    shifted = depth - depth.amin((1, 2, 3), keepdim=True)  # keeps a flat map exactly flat through the resize
    return 2 * _stretch(interpolate(shifted, (size, size), mode="bicubic")) - 1


def depth_to_pictures(depth: Tensor) -> list[Image.Image]:
    """16-bit pictures. Stretching loses nothing, because the depth is relative."""
    return [
        Image.fromarray(levels.astype(np.uint16)) for levels in (_stretch(depth)[:, 0] * _WHITE).round().cpu().numpy()
    ]


def depth_from_pictures(pictures: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(picture, np.float32) for picture in pictures]))[:, None] / _WHITE
