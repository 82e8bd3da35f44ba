"""diffusers' blocks rewritten for sampling: the same maths, with far fewer passes over memory."""

from typing import Any

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import conv2d, conv_transpose2d, gelu, linear, scaled_dot_product_attention

from podia.models.devices import fast_dtype, place
from podia.models.kernels import twin_of


def streamline(model: Any) -> Any:
    """Turns a UNet or a VAE into one that can only sample, in place. Blocks of an unusual kind stay as they are."""
    device = model.device
    for parent in list(model.requires_grad_(False).eval().modules()):
        for name, block in parent.named_children():
            if name == "conv_norm_out":
                parent.add_module(name, LastNorm(block))
            for kind in (Residual, Transformer, Doubler):
                if kind.stands_for(block):
                    parent.add_module(name, kind(block))
    return place(model, device, fast_dtype(device))


@twin_of("diffusion")
def group_norm(x: Tensor, norm: nn.GroupNorm, silu: bool, shift: Tensor | None = None) -> Tensor:
    """Adds `shift` [N or 1, C] to features [N, C, H, W], normalises them, and perhaps applies SiLU."""
    normal: Tensor = norm(x if shift is None else x + shift[:, :, None, None])
    return functional.silu(normal, inplace=True) if silu else normal


@twin_of("diffusion")
def add_with_bias(x: Tensor, other: Tensor, bias: Tensor) -> Tensor:
    return (x + other).add_(bias[:, None, None])


@twin_of("diffusion")
def add_and_norm(x: Tensor, other: Tensor | None, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    total = x if other is None else x + other
    return total, norm(total)


@twin_of("diffusion")
def gate(x: Tensor) -> Tensor:
    value, opening = x.chunk(2, -1)
    return value * gelu(opening)


class LastNorm(nn.Module):
    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.norm, silu=False)


class Residual(nn.Module):
    """Each convolution's bias is added by whatever reads its output next."""

    @staticmethod
    def stands_for(block: Any) -> bool:
        return (
            type(block) is ResnetBlock2D
            and isinstance(block.nonlinearity, nn.SiLU)
            and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
            and not (block.up or block.down or block.skip_time_act)
        )

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block, shortcut = block, block.conv_shortcut
        self.bias = nn.Buffer(block.conv2.bias + (0 if shortcut is None or shortcut.bias is None else shortcut.bias))

    def forward(self, x: Tensor, temb: Tensor | None) -> Tensor:
        block, shift = self.block, self.block.conv1.bias[None]
        if block.time_emb_proj is not None and temb is not None:
            shift = shift + block.time_emb_proj(functional.silu(temb))
        h = conv2d(group_norm(x, block.norm1, silu=True), block.conv1.weight, padding=1)
        h = conv2d(group_norm(h, block.norm2, silu=True, shift=shift), block.conv2.weight, padding=1)
        return add_with_bias(h, x if block.conv_shortcut is None else conv2d(x, block.conv_shortcut.weight), self.bias)


class Attention(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.heads, self.to_query, self.to_out = block.heads, block.to_q, block.to_out[0]
        self.to_key_and_value = nn.Buffer(torch.cat([block.to_k.weight, block.to_v.weight]))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        """Tokens [N, L, C] attend to a context [N, M, D]."""
        parts = self.to_query(x), *linear(context, self.to_key_and_value).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended: Tensor = self.to_out(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return attended


class Transformer(nn.Module):
    """Features stay channels-last throughout, which is also the layout of tokens."""

    @staticmethod
    def stands_for(block: Any) -> bool:
        if type(block) is not Transformer2DModel or not block.is_input_continuous:
            return False
        layer, *more = block.transformer_blocks
        return (
            not (more or layer.only_cross_attention or hasattr(layer, "fuser") or layer.attn1.to_k.bias is not None)
            and layer.norm_type == "layer_norm"
            and isinstance(layer.ff.net[0], GEGLU)
        )

    def __init__(self, block: Any) -> None:
        super().__init__()
        (layer,) = block.transformer_blocks
        self.norm, self.proj_in, self.proj_out = block.norm, block.proj_in, block.proj_out
        self.norm1, self.norm2, self.norm3 = layer.norm1, layer.norm2, layer.norm3
        self.to_itself, self.to_text = Attention(layer.attn1), Attention(layer.attn2)
        self.widen, self.narrow = layer.ff.net[0].proj, layer.ff.net[2]

    def forward(self, x: Tensor, encoder_hidden_states: Tensor, **unused: object) -> tuple[Tensor]:
        pixels = group_norm(x, self.norm, silu=False).movedim(1, -1)
        h, normal = add_and_norm(_project(pixels.flatten(1, 2), self.proj_in), None, self.norm1)
        h, normal = add_and_norm(h, self.to_itself(normal, normal), self.norm2)
        h, normal = add_and_norm(h, self.to_text(normal, encoder_hidden_states), self.norm3)
        h += self.narrow(gate(self.widen(normal)))
        return (x + _project(h, self.proj_out).view(pixels.shape).movedim(-1, 1),)


def _project(tokens: Tensor, layer: Any) -> Tensor:
    """SD 2 has a linear layer here, and SD 1 a 1x1 convolution."""
    return linear(tokens, layer.weight.flatten(1), layer.bias)


class Doubler(nn.Module):
    """Repeating pixels and then a 3x3 convolution is a transposed 4x4 one, with 4/9 of the arithmetic."""

    @staticmethod
    def stands_for(block: Any) -> bool:
        return type(block) is Upsample2D and block.use_conv and block.interpolate and block.norm is None

    def __init__(self, block: Any) -> None:
        super().__init__()
        overlaps = functional.avg_pool2d(functional.pad(block.conv.weight, (1, 1, 1, 1)), 2, 1, divisor_override=1)
        self.block, self.weight = block, nn.Buffer(overlaps.flip(2, 3).transpose(0, 1))

    def forward(self, x: Tensor, output_size: tuple[int, int] | None = None) -> Tensor:
        if output_size is None:
            return conv_transpose2d(x, self.weight, self.block.conv.bias, stride=2, padding=1)
        resized: Tensor = self.block(x, output_size)
        return resized
