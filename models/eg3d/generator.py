"""EG3D's generator: latent and camera to styles, styles to three planes, planes to a rendered and upsampled image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from inspect import unwrap
from itertools import repeat
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from podia.config import Config
from podia.models.cameras import CAMERA_SIZE, Rig, rays
from podia.models.devices import upload, working_dtype
from podia.models.eg3d.decode import NVIDIA_PLANES, Decoder, PlaneAxes, Planes, decode, fold_planes
from podia.models.eg3d.layers import Mapping, StyledConv, ToImage
from podia.models.eg3d.ops import smooth
from podia.models.images import resize
from podia.models.radiance import Generator3D, Rendering
from podia.models.volume import RadianceField, Volume, render_rays

EXACT_UP_TO = 32  # pixels. Smaller blocks cost little in float32, and their rounding would reach every later one.

Resolution = Annotated[int, Field(ge=4, le=2048)]


class UpsamplerConfig(Config):
    input_resolution: Resolution = 128
    output_resolution: Resolution = 512
    widths: tuple[PositiveInt, PositiveInt] = (256, 128)
    clamp: PositiveFloat | None = 256.0
    antialias: bool = True
    noise: bool = False
    adds_to_raw: bool = False
    """NVIDIA's 2x upsamplers add their first block's output to the raw image in place, and were trained so."""

    @model_validator(mode="after")
    def _doubles_or_quadruples(self) -> Self:
        if self.output_resolution not in (2 * self.input_resolution, 4 * self.input_resolution):
            raise ValueError("super-resolution must enlarge 2 or 4 times")
        return self


class GeneratorConfig(Config):
    """The defaults are those of the published FFHQ model."""

    z_dim: PositiveInt = 512
    w_dim: PositiveInt = 512
    mapping_layers: Annotated[int, Field(ge=1, le=64)] = 2
    camera_scale: float = 1.0
    """A factor on the mapping network's camera. 0 turns pose conditioning off."""
    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=10)] = (512, 512, 512, 512, 512, 256, 128)
    """Of the backbone at 4, 8, 16... pixels."""
    clamp: PositiveFloat | None = None
    plane_channels: PositiveInt = 32
    plane_axes: PlaneAxes = NVIDIA_PLANES
    decoder_width: PositiveInt = 64
    decoder_rate: PositiveFloat = 1.0
    density_gain: PositiveFloat = 1.0
    """A factor on the decoder's density, with which a small network can make solid surfaces."""
    feature_channels: Annotated[int, Field(ge=3)] = 32
    render_resolution: Resolution = 128
    volume: Volume = Volume()
    upsampler: UpsamplerConfig = UpsamplerConfig()
    rig: Rig = Rig(pivot=(0, 0, 0.2))

    @property
    def resolution(self) -> int:
        return self.upsampler.output_resolution


@dataclass
class Noise:
    """All the randomness of a training pass, drawn beforehand so that splitting a batch changes nothing."""

    maps: list[Tensor]  # [N, 1, R, R] for each styled layer of the backbone
    jitter: Tensor  # [N, r * r, samples]

    def of(self, part: Callable[[Tensor], Tensor]) -> Self:
        return type(self)([part(noise) for noise in self.maps], part(self.jitter))


class Block(nn.Module):
    """Two styled convolutions and a contribution to the image. The first block starts from a constant instead."""

    def __init__(
        self, inputs: int, width: int, channels: int, w_dim: int, resolution: int, doubles: bool, clamp: float | None
    ) -> None:
        super().__init__()
        self.const = None if inputs else nn.Parameter(torch.randn(width, resolution, resolution))
        self.conv0 = StyledConv(inputs, width, w_dim, resolution, doubles, clamp) if inputs else None
        self.conv1 = StyledConv(width, width, w_dim, resolution, False, clamp)
        self.torgb = ToImage(width, channels, w_dim, clamp)
        self.doubles = doubles
        self.convs, self.resolution = [conv for conv in (self.conv0, self.conv1) if conv], resolution


def _grow(
    blocks: Sequence[Block], x: Tensor, image: Tensor | None, ws: Sequence[Tensor], noises: Iterator[Tensor | None]
) -> list[Tensor]:
    """The image after each block. There is a w for each convolution, which the image before it shares, and one more."""
    half, images = working_dtype(x.device), []
    with torch.autocast(x.device.type, enabled=False):
        convs = [(block, conv) for block in blocks for conv in block.convs]
        styles = [conv.affine(w) for (_, conv), w in zip(convs, ws, strict=False)]
        x = (x * styles[0][:, :, None, None]).contiguous(memory_format=torch.channels_last)
        for index, (block, conv) in enumerate(convs):
            x = x.to(half if block.resolution > EXACT_UP_TO else torch.float32)
            following = styles[index + 1 : index + 2]
            if conv is block.conv0:
                (x,) = conv(x, styles[index], next(noises), *following)
                continue
            outputs = conv(x, styles[index], next(noises), block.torgb.affine(ws[index + 1]), *following)
            x, detail = outputs[-1], block.torgb(outputs[0])
            if image is not None and block.doubles:
                image = smooth(image, 2, gain=4.0, up=2)
            image = detail if image is None else image + detail
            images.append(image)
    return images


def _constant_noise(module: nn.Module) -> list[Tensor]:
    return [layer.noise_const for layer in module.modules() if isinstance(layer, StyledConv)]


class Synthesis(nn.Module):
    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        for level, (inputs, width) in enumerate(zip((0, *config.widths), config.widths, strict=False)):
            block = Block(inputs, width, 3 * config.plane_channels, config.w_dim, 4 << level, level > 0, config.clamp)
            self.add_module(f"b{4 << level}", block)

    def forward(self, ws: Tensor, noise: list[Tensor] | None = None) -> Tensor:
        """Planes [N, 3C, R, R] from styles [N, L, w_dim]."""
        blocks = [block for block in self.children() if isinstance(block, Block)]
        noises = iter(noise or _constant_noise(self))
        return _grow(blocks, self.get_parameter("b4.const")[None], None, ws.unbind(1), noises)[-1]


class StyleMapping(Mapping):
    w_avg: Tensor

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__(config.z_dim, CAMERA_SIZE, config.w_dim, config.mapping_layers)
        self.register_buffer("w_avg", torch.zeros(config.w_dim))


class Backbone(nn.Module):
    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        self.mapping, self.synthesis = StyleMapping(config), Synthesis(config)


class Upsampler(nn.Module):
    def __init__(self, config: UpsamplerConfig, channels: int, w_dim: int) -> None:
        super().__init__()
        (first, second), size = config.widths, config.output_resolution
        self.block0 = Block(channels, first, 3, w_dim, size // 2, size // 2 > config.input_resolution, config.clamp)
        self.block1 = Block(first, second, 3, w_dim, size, True, config.clamp)
        self.config = config

    def forward(self, features: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """The image and the raw image, from features [N, F, r, r] and one style [N, w_dim]."""
        x = resize(features, self.config.input_resolution, self.config.antialias)
        noises = iter(_constant_noise(self)) if self.config.noise else repeat(None)
        halfway, image = _grow([self.block0, self.block1], x, x[:, :3], [w] * 5, noises)
        return image, halfway if self.config.adds_to_raw else features[:, :3]


class Generator(Generator3D):
    config: GeneratorConfig

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        self.backbone = Backbone(config)
        self.decoder = Decoder(
            config.plane_channels, config.decoder_width, config.feature_channels, config.decoder_rate
        )
        self.superresolution = Upsampler(config.upsampler, config.feature_channels, config.w_dim)
        self.config = config

    def styles(
        self, z: Tensor, condition: Tensor | None = None, truncation: float = 1.0, cutoff: int | None = None
    ) -> Tensor:
        """ws [N, L, w_dim], conditioned on cameras [N or 1, 25] that are frontal by default."""
        condition = self.config.rig.cameras() if condition is None else condition
        mapping = self.backbone.mapping
        w = mapping(z, upload(condition, z.device).expand(len(z), -1) * self.config.camera_scale)
        ws: Tensor = w[:, None].repeat(1, 2 * len(self.config.widths), 1)
        if truncation != 1:
            ws[:, :cutoff] = mapping.w_avg.lerp(w, truncation)[:, None]
        return ws

    def field(self, ws: Tensor, noise: Noise | None = None) -> "TriPlaneField":
        return TriPlaneField(
            self, fold_planes(self.backbone.synthesis(ws, noise.maps if noise else None), self.config.plane_axes)
        )

    def view(self, field: RadianceField, ws: Tensor, cameras: Tensor, noise: Noise | None = None) -> Rendering:
        """Renders fields that were already made, each from its camera [N, 25]."""
        size, volume = self.config.render_resolution, self.config.volume
        colour, opacity, depth = render_rays(
            field, *rays(upload(cameras, ws.device), size), volume, noise.jitter if noise else None
        )
        opacity, depth = opacity.view(-1, 1, size, size), depth.view(-1, 1, size, size)
        # EG3D widens each sample's sigmoid by 0.001 each way. Compositing is linear, so once a ray is enough.
        colour = 1.002 * colour.unflatten(2, (size, size)) - 0.001 * opacity
        features = 2 * (colour + 1 - opacity if volume.white_background else colour) - 1
        features = features.contiguous(memory_format=torch.channels_last)
        image, raw = self.superresolution(features, ws[:, -1])
        return Rendering(image, raw, features, opacity, depth)

    def forward(self, ws: Tensor, cameras: Tensor, noise: Noise | None = None) -> Rendering:
        """Without `noise` the result is the same every time."""
        return self.view(self.field(ws, noise), ws, cameras, noise)

    def draw_noise(self, batch: int) -> Noise:
        maps = [torch.randn(batch, 1, *const.shape, device=self.device) for const in _constant_noise(self.backbone)]
        samples = self.config.volume.coarse_samples + self.config.volume.fine_samples
        return Noise(maps, torch.rand(batch, self.config.render_resolution**2, samples, device=self.device))


class TriPlaneField:
    """The density and colour of a batch of identities, at points in world coordinates."""

    def __init__(self, generator: Generator, planes: Planes) -> None:
        self.planes, self.weights, self.config = planes, generator.decoder.weights(), generator.config

    def __call__(self, points: Tensor, colour: bool = True) -> tuple[Tensor, Tensor]:
        lookup = unwrap(decode) if points.requires_grad else decode  # the kernel has no gradient for its points
        density, colours = lookup(points * (2 / self.config.volume.box), self.planes, self.weights, colour)
        return density * self.config.density_gain, colours

    def density(self, points: Tensor) -> Tensor:
        """Raw density [N, M] at points [N, M, 3], in float32 because its users compare nearby points."""
        with torch.autocast(points.device.type, enabled=False):
            return self(points, colour=False)[0]
