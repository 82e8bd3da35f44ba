"""Exact measures of a mini generator, against the world's true heads."""

from collections import Counter
from collections.abc import Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor
from trimesh import Trimesh

from podia.models.cameras import rays
from podia.models.mini.species import KINDS, TRAITS, make_head, species_of
from podia.models.mini.world import POSES, RESOLUTION, RIG, Head
from podia.models.raster import visible
from podia.models.seeding import stream

INDIVIDUALS = 12
POINTS = 4000


def kinds_named(texts: Sequence[str]) -> list[str]:
    """A species stands for all its breeds, unless its text names one."""
    named = []
    for words in (text.split() for text in texts):
        named += [kind for kind in KINDS if kind in words] or [kind for kind in KINDS if species_of(kind) in words]
    return list(dict.fromkeys(named))


def shares(kinds: Tensor) -> dict[str, float]:
    """Of the judge's verdicts [N], the commonest first."""
    return {[*KINDS][kind]: round(count / len(kinds), 4) for kind, count in Counter(kinds.tolist()).most_common()}


def shape_errors(mesh: Trimesh, kinds: Sequence[str]) -> tuple[float, float]:
    """Mean distances in world units, between what cameras see of the mesh and of the true head nearest to it.

    The first is from the mesh to the head. The second is back, and so counts an ear or a trunk that is missing.
    """
    cameras = RIG.cameras(POSES.yaw * torch.linspace(-1, 1, 3))
    vertices, faces = torch.tensor(mesh.vertices).float(), torch.tensor(mesh.faces)
    points = vertices[torch.stack([visible(vertices, vertices, faces, camera) for camera in cameras]).any(0)]
    latents = torch.cat([torch.zeros(1, TRAITS), torch.randn(INDIVIDUALS - 1, TRAITS, generator=stream("individuals"))])
    heads = [make_head(kind, latent) for kind in kinds for latent in latents]
    errors = torch.stack([head.distance(points[:: max(1, len(points) // POINTS)]).abs().mean() for head in heads])
    truth = torch.cat([_seen_of(heads[int(errors.argmin())], camera) for camera in cameras])
    return float(errors.min()), float(KDTree(vertices).query(truth)[0].mean())


def _seen_of(head: Head, camera: Tensor) -> Tensor:
    view, (origin, directions) = head.render(camera), rays(camera[None], RESOLUTION)
    return (origin + view.depth.view(1, -1, 1) * directions)[0, view.coverage.flatten() == 1]
