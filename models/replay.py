"""CUDA graphs, for steps so small that launching their kernels takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Calls `work`, which on a GPU is recorded once and then replayed on each call's tensors.

    So `work` must draw nothing at random, never wait for the GPU, always get the same shapes, and be safe to repeat.
    """

    def __init__(self, work: Callable[..., Tensor]) -> None:
        self.work = work
        self.recording: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not (inputs and inputs[0].is_cuda):
            return self.work(*inputs)
        with torch.cuda.device_of(inputs[0]):
            self.recording = graph, slots, result = self.recording or self._record([x.clone() for x in inputs])
            torch._foreach_copy_(slots, inputs)
            graph.replay()
            return result.clone()

    def _record(self, slots: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.work(*slots)  # libraries set themselves up on first use, which cannot be recorded
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            return graph, slots, self.work(*slots)
