"""Marching cubes on any device, touching only the cells that the surface crosses."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Edge = tuple[int, int]  # two corners, the lower first. Bit k of a corner is its position along axis k.


def marching_cubes(grid: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Vertices [V, 3] in units of cells, and faces [F, 3] that face away from what is above `level`."""
    cases = (grid > level).to(torch.uint8)
    for axis, size in enumerate(grid.shape):
        cases = cases.narrow(axis, 0, size - 1).add(cases.narrow(axis, 1, size - 1), alpha=1 << (1 << axis))
    cells = ((cases + 1) > 1).nonzero()  # neither 0 nor 255
    triangles = _triangles().to(grid.device)[cases[cells.unbind(1)].long()]
    cell, slot = (triangles[..., 0, 0] >= 0).nonzero(as_tuple=True)
    low, high = triangles[cell, slot].long().unbind(-1)

    strides, bits = (torch.tensor(x, device=grid.device) for x in (grid.stride(), (1, 2, 4)))
    corners = ((torch.arange(8, device=grid.device)[:, None] & bits > 0) * strides).sum(1)
    starts = (cells * strides).sum(1)[cell, None] + corners[low]
    edges, faces = (3 * starts + (high - low) // 2).unique(return_inverse=True)
    start, axis = edges // 3, edges % 3
    here, there = grid.view(-1)[start], grid.view(-1)[start + strides[axis]]
    vertices = torch.stack(torch.unravel_index(start, grid.shape), 1).float()
    return vertices.scatter_add(1, axis[:, None], ((level - here) / (there - here))[:, None]), faces


@cache
def _triangles() -> Tensor:
    """[256, triangle, 3, 2]: for each set of inside corners, the edges that its triangles join, and then -1."""
    cases = ([triangle for loop in _loops(case) for triangle in _fan(loop)] for case in range(256))
    return pad_sequence([torch.tensor(case, dtype=torch.int8).view(-1, 3, 2) for case in cases], True, -1)


def _loops(case: int) -> Iterator[list[Edge]]:
    """Where the surface meets the cube's faces. Each face decides alone, so neighbouring cubes agree."""
    following: dict[Edge, Edge] = {}
    for axis, side in product(range(3), range(2)):
        u, v = (1 << (axis + turn) % 3 for turn in ((1, 2) if side else (2, 1)))
        ring = [side << axis | corner for corner in (0, u, u | v, v)]  # anticlockwise from outside
        crossed = [(a, b) for a, b in zip(ring, ring[1:] + ring[:1], strict=True) if (case >> a ^ case >> b) & 1]
        for entry, leaving in zip(crossed, crossed[1:] + crossed[:1], strict=True):
            if case >> entry[1] & 1:
                following[min(entry), max(entry)] = min(leaving), max(leaving)
    while following:
        loop = [next(iter(following))]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield loop


def _fan(loop: list[Edge]) -> list[tuple[Edge, Edge, Edge]]:
    """No diagonal may lie in a face of the cube, where the neighbour could put one too."""

    def in_one_face(corners: tuple[int, ...]) -> bool:
        return any(len({corner & bit for corner in corners}) == 1 for bit in (1, 2, 4))

    turns = (loop[start:] + loop[:start] for start in range(len(loop)))
    apex, *rest = next(turn for turn in turns if not any(in_one_face(turn[0] + edge) for edge in turn[2:-1]))
    return [(apex, a, b) for a, b in pairwise(rest)]
