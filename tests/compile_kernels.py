"""Compiles, with no GPU, the kernels that the published sizes use. Prints the most shared memory that one needs."""

import sys
from types import SimpleNamespace

import torch
import triton
from helpers import kernels_on
from torch import nn
from triton.backends.compiler import GPUTarget

from podia.models.diffusion import streamlined
from podia.models.eg3d import ops
from podia.models.eg3d.decode import NVIDIA_PLANES, Decoder, decode, fold_planes
from podia.models.volume import blend

target, compiled, launch = GPUTarget("cuda", int(sys.argv[1]), 32), [], triton.JITFunction.run
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
triton.JITFunction.run = lambda *args, warmup, **options: compiled.append(launch(*args, warmup=True, **options))

x, style = torch.zeros(2, 320, 8, 8, dtype=torch.bfloat16, requires_grad=True), torch.ones(2, 320, requires_grad=True)
planes = fold_planes(torch.zeros(1, 96, 16, 16, requires_grad=True), NVIDIA_PLANES)
with kernels_on(True):
    with torch.autocast("cpu", torch.bfloat16):
        density, colour = decode(torch.zeros(1, 96, 3), planes, Decoder(32, 64, 32, 1).weights())
    outputs = [
        blend(colour.unflatten(2, (2, 48)), density.view(1, 2, 48)),
        decode(torch.zeros(1, 96, 3), planes, Decoder(32, 64, 32, 1).weights(), colour=False)[0],
        *ops.activate(x, style[0], 256, 1, style, (torch.zeros(8, 8), style[0, 0]), (style, style)),
        ops.smooth(x, 1, down=2),
    ]
    sum(output.sum() for output in outputs).backward()
    streamlined.group_norm(x, nn.GroupNorm(32, 320), silu=True, shift=style)
    streamlined.add_with_bias(x, x, style[0])
    streamlined.add_and_norm(x.movedim(1, -1), x.movedim(1, -1), nn.LayerNorm(320))
    streamlined.gated_linear(x.movedim(1, -1), nn.Linear(320, 2560).bfloat16())
print(len(compiled), max(kernel.metadata.shared for kernel in compiled))
