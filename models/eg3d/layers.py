"""StyleGAN2's layers. Weights are stored without their gains, under NVIDIA's names."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu, linear


def activate(x: Tensor, clamp: float | None = None) -> Tensor:
    return limit(leaky_relu(x, 0.2) * math.sqrt(2), clamp)


def limit(x: Tensor, clamp: float | None) -> Tensor:
    return x if clamp is None else x.clamp(-clamp, clamp)


def unit_variance(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()


def _binomial(like: Tensor, gain: float) -> Tensor:
    """The filter [1, 3, 3, 1] along both axes, as a kernel [C, 1, 4, 4] for each channel of `like`."""
    taps = 4 - (2 * torch.arange(4, device=like.device, dtype=like.dtype) - 3).abs()
    return (taps.outer(taps) * (gain / 64)).repeat(like.shape[1], 1, 1, 1)


class _Smooth(torch.autograd.Function):
    """The filter is its own adjoint, which spares R1 the slow second derivative of a grouped convolution."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: int, gain: float) -> Tensor:
        ctx.padding, ctx.gain = padding, gain
        return conv2d(x, _binomial(x, gain), padding=padding, groups=x.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return smooth(gradient, 3 - ctx.padding, ctx.gain), None, None


def smooth(x: Tensor, padding: int, gain: float = 1.0) -> Tensor:
    """[N, C, H, W] to [N, C, H + 2 padding - 3, W + 2 padding - 3]."""
    smoothed: Tensor = _Smooth.apply(x, padding, gain)
    return smoothed


def upsample(x: Tensor) -> Tensor:
    return conv_transpose2d(x, _binomial(x, 4.0), stride=2, padding=1, groups=x.shape[1])


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], bias))
        self.rate = rate

    def scaled(self) -> tuple[Tensor, Tensor]:
        return self.weight * (self.rate / math.sqrt(self.weight.shape[1])), self.bias * self.rate

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, *self.scaled())


class Conv(nn.Module):
    """A plain convolution, which may halve the size."""

    def __init__(self, inputs: int, outputs: int, kernel: int, halves: bool = False, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.halves = halves

    def forward(self, x: Tensor) -> Tensor:
        weight, padding = self.weight / math.sqrt(self.weight[0].numel()), self.weight.shape[-1] // 2
        if self.halves:
            return conv2d(smooth(x, padding + 1), weight, self.bias, stride=2)
        return conv2d(x, weight, self.bias, padding=padding)


class StyledConv(nn.Module):
    """A modulated 3x3 convolution. Styles scale the activations, not the weights, so it is never grouped."""

    noise_const: Tensor

    def __init__(
        self, inputs: int, outputs: int, w_dim: int, resolution: int, doubles: bool, clamp: float | None
    ) -> None:
        super().__init__()
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros([]))
        self.register_buffer("noise_const", torch.randn(resolution, resolution))
        self.doubles, self.clamp = doubles, clamp

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None) -> Tensor:
        """Features [N, I, H, W], a style [N, w_dim], and noise that broadcasts to the output."""
        with torch.autocast(x.device.type, enabled=False):
            style = self.affine(w)
            demodulation = (style.square() @ self.weight.square().sum((2, 3)).T + 1e-8).rsqrt()
        x = x * style.to(x.dtype)[:, :, None, None]
        if self.doubles:
            x = smooth(conv_transpose2d(x, self.weight.transpose(0, 1), stride=2), 1, gain=4.0)
        else:
            x = conv2d(x, self.weight, padding=1)
        x = torch.addcmul(self.bias.to(x.dtype)[:, None, None], x, demodulation.to(x.dtype)[:, :, None, None])
        if noise is not None:
            x = x + (noise * self.noise_strength).to(x.dtype)
        return activate(x, self.clamp)


class ToImage(nn.Module):
    def __init__(self, inputs: int, outputs: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.clamp = clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.affine(w) / math.sqrt(x.shape[1])
        return limit(conv2d(x * style.to(x.dtype)[:, :, None, None], self.weight, self.bias), self.clamp).float()


class Mapping(nn.Module):
    """From a latent and a camera, or from a camera alone when `z_dim` is 0, to a vector [N, width]."""

    def __init__(self, z_dim: int, camera_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = Dense(camera_size, width)
        self.layers = [Dense(width + (0 if index else z_dim), width, rate=0.01) for index in range(layers)]
        for index, layer in enumerate(self.layers):
            self.add_module(f"fc{index}", layer)

    def forward(self, z: Tensor | None, cameras: Tensor) -> Tensor:
        with torch.autocast(cameras.device.type, enabled=False):
            x = unit_variance(self.embed(cameras))
            if z is not None:
                x = torch.cat([unit_variance(z), x], 1)
            for layer in self.layers:
                x = activate(layer(x))
        return x
