"""StyleGAN2's layers. Weights are stored without their gains, under NVIDIA's names."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu, linear, pad

from podia.models.eg3d.ops import activate, convolve, limit, smooth


def leaky(x: Tensor) -> Tensor:
    return leaky_relu(x, 0.2) * math.sqrt(2)


def unit_variance(x: Tensor) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], bias))
        self.rate, self.gain = rate, rate / math.sqrt(inputs)

    def scaled(self) -> tuple[Tensor, Tensor]:
        return self.weight * self.gain, self.bias * self.rate

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight.T, beta=self.rate, alpha=self.gain)


class Conv(nn.Module):
    """A plain convolution, which may halve the size. One with a bias ends in the activation."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, clamp: float | None, halves: bool = False, bias: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.clamp, self.halves = clamp, halves

    def forward(self, x: Tensor, gain: float = 1.0) -> Tensor:
        inputs, padding = self.weight[0].numel(), self.weight.shape[-1] // 2
        weight = self.weight * ((gain if self.bias is None else 1) / math.sqrt(inputs))
        if not self.halves:
            x = convolve(x, weight, 1, padding)
        elif padding:
            x = convolve(smooth(x, padding + 1), weight, 2, 0)
        else:
            x = convolve(smooth(x, 1, down=2), weight, 1, 0)
        return x if self.bias is None else activate(x, self.bias, self.clamp, gain)[0]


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

    def forward(self, x: Tensor, style: Tensor, noise: Tensor | None, *readers: Tensor) -> tuple[Tensor, ...]:
        """Takes features [N, I, H, W] that `style` [N, I] has modulated, and modulates its own for each reader."""
        demodulation = (style.square() @ self.weight.square().sum((2, 3)).T + 1e-8).rsqrt()
        if self.doubles:
            x = smooth(conv_transpose2d(x, self.weight.to(x.dtype).transpose(0, 1), stride=2), 1, gain=4.0)
        else:
            x = conv2d(x, self.weight.to(x.dtype), padding=1)
        noisy = None if noise is None else (noise, self.noise_strength)
        return activate(x, self.bias, self.clamp, scale=demodulation, noise=noisy, styles=readers)


class ToImage(nn.Module):
    def __init__(self, inputs: int, outputs: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.clamp = clamp

    def forward(self, x: Tensor) -> Tensor:
        """Takes features [N, I, H, W] that its style has modulated."""
        spare = -len(self.bias) % 8  # tensor cores want rows of 16 bytes
        weight = pad(self.weight.flatten(1) / math.sqrt(x.shape[1]), (0, 0, 0, spare)).to(x.dtype)
        image = linear(x.movedim(1, -1), weight, pad(self.bias, (0, spare)).to(x.dtype))
        return limit(image[..., : len(self.bias)].movedim(-1, 1), self.clamp)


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
                x = leaky(layer(x))
        return x
