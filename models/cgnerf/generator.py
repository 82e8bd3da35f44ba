"""The generator (section 2.2): a condition and two codes drive a FiLM-SIREN, whose rendered features are upsampled."""

import math
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate, leaky_relu, normalize

from podia.config import Config
from podia.models.cameras import Rig, rays
from podia.models.cgnerf.conditions import Condition
from podia.models.devices import upload, working_dtype
from podia.models.images import resize
from podia.models.radiance import Generator3D, Rendering
from podia.models.volume import Volume, render_rays

Layers = Annotated[int, Field(ge=1, le=32)]
FRAME = 0.32  # half the width that a camera sees at the origin
STORED = 25  # times pi-GAN's weights, whose own scale would turn to noise at the paper's learning rate


class Architecture(Config):
    """The defaults are the paper's."""

    code_size: PositiveInt = 100
    width: PositiveInt = 256
    shape_layers: Layers = 5
    appearance_layers: Layers = 4
    decoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (256, 128, 64)
    render_resolution: Annotated[int, Field(ge=2, le=128)] = 32
    samples: Annotated[int, Field(ge=4, le=1024)] = 48
    field_of_view: Annotated[float, Field(ge=1, le=60)] = 30.0
    """Across the image, in degrees. The camera stands where the subject fills the frame."""
    depth: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Of the rendered volume."""
    detail: PositiveFloat = 10.0
    """The first layer's highest frequency at the start, in radians from the centre of the volume to its side."""
    density_gain: PositiveFloat = 10.0
    plain_background: bool = False

    @property
    def z_dim(self) -> int:
        return 2 * self.code_size

    @property
    def resolution(self) -> int:
        return 4 * self.render_resolution

    @property
    def rig(self) -> Rig:
        slope = math.tan(math.radians(self.field_of_view / 2))
        return Rig(radius=FRAME / slope, focal=0.5 / slope)

    @property
    def volume(self) -> Volume:
        limits = (self.rig.radius - self.depth / 2, self.rig.radius + self.depth / 2)
        return Volume(
            box=self.depth,
            limits=limits,
            coarse_samples=self.samples,
            fine_samples=0,
            white_background=self.plain_background,
        )


class Conditioning(Config):
    """How a picture or a text becomes the vector that the generator takes."""

    kinds: tuple[Condition, ...] = ("color",)
    encoder: str = ""  # its location
    digest: str = ""
    size: PositiveInt = 512
    symmetric: bool = False


class CgNerfConfig(Architecture):
    conditioning: Conditioning = Conditioning()


def _mapping(inputs: int, width: int, layers: int) -> nn.Sequential:
    """To a frequency and a phase for each unit of each of `layers`."""
    dense = [nn.Linear(a, b) for a, b in pairwise([inputs, width, width, width, 2 * layers * width])]
    for layer, gain in zip(dense, (1, 1, 1, 0.075), strict=True):
        nn.init.kaiming_normal_(layer.weight, 0.2).data.mul_(gain)
    return nn.Sequential(*[part for layer in dense for part in (layer, nn.LeakyReLU(0.2))][:-1])


def _siren(inputs: int, outputs: int, bound: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.uniform_(layer.weight, -bound, bound)
    nn.init.uniform_(layer.bias, -math.pi, math.pi)
    return layer


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        merged: Tensor = self.skip(x) + self.second(leaky_relu(self.first(x), 0.2))
        return merged


class CgNerf(Generator3D):
    config: CgNerfConfig

    def __init__(self, config: CgNerfConfig) -> None:
        super().__init__()
        width, inputs = config.width, config.conditioning.size + config.code_size
        self.shape_mapping = _mapping(inputs, width, config.shape_layers)
        self.appearance_mapping = _mapping(inputs, width, config.appearance_layers)
        sizes = [3, *[width] * (config.shape_layers - 1), width + 3, *[width] * (config.appearance_layers - 1)]
        bounds = [config.detail * STORED / 30, *(math.sqrt(6 / size) for size in sizes[1:])]
        self.siren = nn.ModuleList(_siren(size, width, bound) for size, bound in zip(sizes, bounds, strict=True))
        self.to_density = nn.Linear(width, 1)
        nn.init.constant_(self.to_density.bias, 0.3)  # a thin fog, so that every sample starts with a gradient
        self.decoder = nn.ModuleList(Residual(a, b) for a, b in pairwise([width, *config.decoder_widths]))
        self.to_image = nn.Conv2d(config.decoder_widths[-1], 3, 1)
        self.condition = nn.Buffer(torch.zeros(1, config.conditioning.size))  # for callers that give none
        self.config = config

    def styles(self, z: Tensor, condition: Tensor | None = None, truncation: float = 1.0) -> Tensor:
        """[N, layer, frequencies and phases], from shape and appearance codes [N, 2 * code_size] and unit vectors."""
        vector = unit_scale(self.condition if condition is None else condition).expand(len(z), -1)
        mappings, codes = (self.shape_mapping, self.appearance_mapping), (truncation * z).chunk(2, 1)
        with torch.autocast(z.device.type, enabled=False):
            styles = [mapping(torch.cat([vector, code], 1)) for mapping, code in zip(mappings, codes, strict=True)]
        return torch.cat(styles, 1).view(len(z), len(self.siren), -1)

    def field(self, ws: Tensor) -> "SirenField":
        return SirenField(self, ws)

    def view(self, field: "SirenField", ws: Tensor, cameras: Tensor, jitter: Tensor | None = None) -> Rendering:
        size = self.config.render_resolution
        origins, directions = rays(upload(cameras, ws.device), size)
        seen = render_rays(lambda points: field(points, origins), origins, directions, self.config.volume, jitter)
        x = features = seen.colour.unflatten(2, (size, size)).contiguous(memory_format=torch.channels_last)
        for index, block in enumerate(self.decoder):
            x = interpolate(block(x), scale_factor=2) if index < 2 else block(x)
        image = self.to_image(leaky_relu(x, 0.2)).float()
        opacity, depth = seen.opacity.view(-1, 1, size, size), seen.depth.view(-1, 1, size, size)
        return Rendering(image, resize(image.detach(), size), features, opacity, depth)

    def forward(self, ws: Tensor, cameras: Tensor, jitter: Tensor | None = None) -> Rendering:
        return self.view(self.field(ws), ws, cameras, jitter)


def unit_scale(vectors: Tensor) -> Tensor:
    """Unit vectors [N, D] at the codes' variance."""
    return vectors * math.sqrt(vectors.shape[1])


class SirenField:
    """sin(frequency * (W h + b) + phase). The frequency is folded into W, so a layer is one product and one sine."""

    def __init__(self, generator: CgNerf, ws: Tensor) -> None:
        self.config, self.to_density = generator.config, generator.to_density
        frequencies, phases = ws[:, :, None].chunk(2, -1)
        self.layers = [
            (layer.weight.T * frequency, layer.bias * frequency + phase)  # type: ignore[operator]
            for layer, frequency, phase in zip(
                generator.siren, ((15 * frequencies + 30) / STORED).unbind(1), phases.unbind(1), strict=True
            )
        ]

    def __call__(self, points: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """Raw density [N, M] and features [N, F, M] at points [N, M, 3], seen from [N, 1, 3]."""
        density, hidden = self._shape(points)
        (weight, bias), *rest = self.layers[self.config.shape_layers :]
        turned = torch.baddbmm(bias, normalize(points - origins, dim=-1), weight[:, -3:])
        hidden = torch.baddbmm(turned, hidden, weight[:, :-3]).sin()
        for weight, bias in rest:
            hidden = torch.baddbmm(bias, hidden, weight).sin()
        return density, hidden.mT

    def density(self, points: Tensor) -> Tensor:
        return self._shape(points)[0]

    def _shape(self, points: Tensor) -> tuple[Tensor, Tensor]:
        (weight, bias), *rest = self.layers[: self.config.shape_layers]
        half = working_dtype(points.device)
        with torch.autocast(points.device.type, enabled=False):  # its angles span many turns
            hidden = torch.baddbmm(bias, points * (2 / self.config.depth), weight).sin().to(half)
        for weight, bias in rest:
            hidden = torch.baddbmm(bias, hidden, weight).sin()
        return self.config.density_gain * self.to_density(hidden)[..., 0].float(), hidden


def mixed_styles(first: Tensor, second: Tensor, frequencies: bool, phases: bool) -> Tensor:
    """Figure 2: [1 + L, L, 2W], in which `second` [1, L, 2W] takes over 0, 1, ... L of the layers of `first`."""
    _, layers, width = first.shape
    replaced = torch.arange(layers) < torch.arange(layers + 1)[:, None]
    units = torch.tensor([frequencies, phases]).repeat_interleave(width // 2)
    return torch.where((replaced[..., None] & units).to(first.device), second, first)
