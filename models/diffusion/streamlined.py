"""diffusers' UNet and VAE rewritten for sampling: the same maths, with far fewer passes over memory."""

from itertools import zip_longest
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import conv2d, conv_transpose2d, gelu, linear, scaled_dot_product_attention

from podia.models.devices import fast_dtype, place
from podia.models.kernels import twin_of

# How SD 1 and SD 2 are built. A model that differs is left to diffusers.
_PLAIN = {
    "act_fn": "silu",
    "addition_embed_type": None,
    "attention_type": "default",
    "center_input_sample": False,
    "class_embed_type": None,
    "dual_cross_attention": False,
    "encoder_hid_dim": None,
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2DCrossAttn",
    "num_class_embeds": None,
    "only_cross_attention": False,
    "resnet_time_scale_shift": "default",
    "reverse_transformer_layers_per_block": None,
    "time_embedding_act_fn": None,
    "transformer_layers_per_block": 1,
}
_PLAIN_BLOCKS = {
    *("DownBlock2D", "CrossAttnDownBlock2D", "DownEncoderBlock2D"),
    *("UpBlock2D", "CrossAttnUpBlock2D", "UpDecoderBlock2D"),
}


def is_plain(model: Any) -> bool:
    blocks = {*model.config.down_block_types, *model.config.up_block_types}
    return blocks <= _PLAIN_BLOCKS and all(model.config.get(key, value) == value for key, value in _PLAIN.items())


def streamline(model: Any) -> Any:
    """Replaces a plain model's blocks, in place. It can then only sample, and a UNet only through `run_unet`."""
    device, replacements = model.device, {ResnetBlock2D: Residual, Transformer2DModel: Transformer, Upsample2D: Doubler}
    for parent in list(model.requires_grad_(False).eval().modules()):
        for name, block in parent.named_children():
            if kind := LastNorm if name == "conv_norm_out" else replacements.get(type(block)):
                parent.add_module(name, kind(block))
    return place(model, device, fast_dtype(device))


def run_unet(unet: Any, noisy: Tensor, t: Tensor, context: Tensor) -> Tensor:
    """[K N, C, h, w] from latents [N, C, h, w] at one timestep, and K texts for each [K N, L, D].

    Guidance's two branches are the same until they first read their texts, so that part is computed once.
    """
    temb = functional.silu(unet.time_embedding(unet.time_proj(t).to(context.dtype)))
    skips = [h := unet.conv_in(noisy.to(context.dtype, memory_format=torch.channels_last))]

    def layer(h: Tensor, residual: Residual, transformer: Transformer | None) -> Tensor:
        h = residual(h, temb)
        return transformer(h, context) if transformer else h

    for block in unet.down_blocks:
        for pair in _layers(block):
            skips.append(h := layer(h, *pair))
        for halver in block.downsamplers or ():
            skips.append(h := halver(h))
    for pair in _layers(unet.mid_block):
        h = layer(h, *pair)
    for block in unet.up_blocks:
        for pair in _layers(block):
            parts = [part.movedim(1, -1) for part in (h, _repeated(skips.pop(), len(h)))]
            h = layer(torch.cat(parts, -1).movedim(-1, 1), *pair)
        for doubler in block.upsamplers or ():
            h = doubler(h, skips[-1].shape[2:])
    predicted: Tensor = unet.conv_out(group_norm(h, unet.conv_norm_out.norm, silu=True))
    return predicted


def _layers(block: Any) -> list[Any]:
    return list(zip_longest(block.resnets, getattr(block, "attentions", ())))


def _repeated(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.cat([x] * (rows // len(x)))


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
def gated_linear(x: Tensor, layer: nn.Linear) -> Tensor:
    value, opening = layer(x).chunk(2, -1)
    gated: Tensor = value * gelu(opening)
    return gated


class LastNorm(nn.Module):
    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.norm, silu=False)


class Residual(nn.Module):
    """Each convolution's bias is added by whatever reads its output next."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block, shortcut = block, block.conv_shortcut
        self.bias = nn.Buffer(block.conv2.bias + (0 if shortcut is None or shortcut.bias is None else shortcut.bias))

    def forward(self, x: Tensor, temb: Tensor | None) -> Tensor:
        """`temb` [1, D] has been through SiLU. A VAE has none."""
        block, shift = self.block, self.block.conv1.bias[None]
        if temb is not None:
            shift = shift + block.time_emb_proj(temb)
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

    def __init__(self, block: Any) -> None:
        super().__init__()
        (layer,) = block.transformer_blocks
        self.norm, self.into = block.norm, block.proj_in  # a 1x1 convolution in SD 1
        self.norm1, self.norm2, self.norm3 = layer.norm1, layer.norm2, layer.norm3
        self.to_itself, self.to_text = Attention(layer.attn1), Attention(layer.attn2)
        self.widen, narrow = layer.ff.net[0].proj, layer.ff.net[2]
        self.narrow, self.out = nn.Buffer(narrow.weight.detach()), nn.Buffer(block.proj_out.weight.flatten(1).detach())
        self.out_bias = nn.Buffer(block.proj_out.bias + self.out @ narrow.bias)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        pixels = group_norm(x, self.norm, silu=False).movedim(1, -1)
        h, normal = add_and_norm(
            linear(pixels.flatten(1, 2), self.into.weight.flatten(1), self.into.bias), None, self.norm1
        )
        h, normal = add_and_norm(h, self.to_itself(normal, normal), self.norm2)
        x, h, normal = (_repeated(part, len(context)) for part in (x, h, normal))
        h, normal = add_and_norm(h, self.to_text(normal, context), self.norm3)
        h.flatten(0, 1).addmm_(gated_linear(normal, self.widen).flatten(0, 1), self.narrow.T)
        return x + linear(h, self.out, self.out_bias).unflatten(1, x.shape[2:]).movedim(-1, 1)


class Doubler(nn.Module):
    """Repeating pixels and then a 3x3 convolution is a transposed 4x4 one, with 4/9 of the arithmetic."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        overlaps = functional.avg_pool2d(functional.pad(block.conv.weight, (1, 1, 1, 1)), 2, 1, divisor_override=1)
        self.block, self.weight = block, nn.Buffer(overlaps.flip(2, 3).transpose(0, 1))

    def forward(self, x: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        if size in (None, (2 * x.shape[2], 2 * x.shape[3])):
            return conv_transpose2d(x, self.weight, self.block.conv.bias, stride=2, padding=1)
        resized: Tensor = self.block(x, size)
        return resized
