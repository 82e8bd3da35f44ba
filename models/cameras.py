"""EG3D's cameras: 25 numbers, a 4x4 camera-to-world matrix and then 3x3 intrinsics in units of image size.

The world has y up and faces look along +z. A camera has x right, y down and z forward.
"""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, FiniteFloat, PositiveFloat, TypeAdapter
from torch import Tensor
from torch.nn.functional import normalize

from podia.config import Config
from podia.errors import InputError

CAMERA_SIZE = 25
FACE_FOCAL = 4.2647  # of the FFHQ and AFHQ labels


class Rig(Config):
    """Where a generator expects its cameras: on a sphere about the origin, aimed at the pivot."""

    radius: PositiveFloat = 2.7
    pivot: tuple[float, float, float] = (0.0, 0.0, 0.0)
    focal: PositiveFloat = FACE_FOCAL

    def cameras(self, yaw: Tensor | float = 0.0, pitch: Tensor | float = 0.0) -> Tensor:
        """Cameras [N, 25] from angles [N] in degrees. Positive yaw moves toward +x, positive pitch upward."""
        angles = (torch.as_tensor(angle, dtype=torch.float32).reshape(-1).deg2rad() for angle in (yaw, pitch))
        turn, rise = torch.broadcast_tensors(*angles)
        position = self.radius * torch.stack([turn.sin() * rise.cos(), rise.sin(), turn.cos() * rise.cos()], -1)
        forward = normalize(torch.tensor(self.pivot) - position)
        right = normalize(torch.linalg.cross(forward, torch.tensor([[0.0, 1.0, 0.0]])))
        pose = torch.stack([right, torch.linalg.cross(forward, right), forward, position], -1)
        rest = torch.tensor([0, 0, 0, 1, self.focal, 0, 0.5, 0, self.focal, 0.5, 0, 0, 1])
        return torch.cat([pose.flatten(1), rest.expand(len(pose), -1)], 1)


class PoseRange(Config):
    """Poses drawn uniformly, up to so many degrees each way."""

    yaw: Annotated[float, Field(ge=0, le=180)] = 20.0
    pitch: Annotated[float, Field(ge=0, lt=90)] = 12.0

    def angles(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Yaw [N] and pitch [N] from uniform numbers [N, 2]."""
        return (2 * uniform[:, 0] - 1) * self.yaw, (2 * uniform[:, 1] - 1) * self.pitch

    def orbit(self, frames: int) -> tuple[Tensor, Tensor]:
        """Yaw [frames] and pitch [frames] of one loop that stays within the range."""
        phase = torch.arange(frames) * (2 * math.pi / frames)
        return self.yaw * phase.sin(), self.pitch / 2 * phase.cos()


def focal_from_fov(degrees: float) -> float:
    """EG3D's convention: roughly the diagonal angle, with its truncated constants."""
    return 1 / (1.414 * math.tan(3.14159 * degrees / 360))


def parse_camera(data: bytes, name: object) -> Tensor:
    """A camera [1, 25] from a JSON list. Real labels come as strings, and about 0.01 off orthonormal."""
    try:
        numbers = TypeAdapter(list[FiniteFloat]).validate_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{name} is not a JSON list of {CAMERA_SIZE} numbers in UTF-8.") from error
    return require_camera(numbers, name)


def require_camera(numbers: Sequence[float], name: object) -> Tensor:
    if len(numbers) != CAMERA_SIZE:
        raise InputError(f"{name} has {len(numbers)} numbers, but a camera has {CAMERA_SIZE}.")
    camera = torch.tensor(numbers, dtype=torch.float32)
    pose = camera[:16].view(4, 4)
    is_rotation = torch.allclose(pose[:3, :3].T @ pose[:3, :3], torch.eye(3), atol=0.1)
    if not (is_rotation and torch.allclose(pose[3], torch.eye(4)[3], atol=1e-3) and camera[16] * camera[20] > 0):
        raise InputError(f"{name} is not a 4x4 camera-to-world matrix and then 3x3 intrinsics, both row by row.")
    return camera[None]


def angles_of(cameras: Tensor) -> Tensor:
    """The yaw and pitch [N, 2] at which cameras [N, 25] stand, in degrees."""
    x, y, z = cameras[:, 3:12:4].unbind(1)
    return torch.stack([x.atan2(z), y.atan2(x.hypot(z))], 1).rad2deg()


def mirror(cameras: Tensor) -> Tensor:
    """The cameras [N, 25] of the same images flipped left to right."""
    mirrored = cameras.clone()
    mirrored[:, [1, 2, 3, 4, 8]] *= -1
    return mirrored


def project(points: Tensor, cameras: Tensor) -> tuple[Tensor, Tensor]:
    """Where world points [N, M, 3] fall in each image, from 0 to 1 [N, M, 2], and their distances [N, M]."""
    pose, intrinsics = cameras[:, :16].view(-1, 4, 4), cameras[:, 16:].view(-1, 3, 3)
    offsets = points - pose[:, None, :3, 3]
    x, y, z = (offsets @ pose[:, :3, :3] @ intrinsics.mT).unbind(-1)
    return torch.stack([x / z, y / z], -1), offsets.norm(dim=-1)


def rays(cameras: Tensor, resolution: int) -> tuple[Tensor, Tensor]:
    """Origins [N, 1, 3] and unit directions [N, resolution^2, 3] through the pixel centres, row by row."""
    pose = cameras[:, :16].view(-1, 4, 4)
    fx, skew, cx, _, fy, cy = cameras[:, 16:22, None].unbind(1)
    centres = (torch.arange(resolution, device=cameras.device) + 0.5) / resolution
    y = (centres.repeat_interleave(resolution) - cy) / fy
    x = (centres.repeat(resolution) - cx - skew * y) / fx
    right, down, forward, origin = pose[:, None, :3].unbind(-1)
    return origin, normalize(x[..., None] * right + y[..., None] * down + forward, dim=-1)
