"""Measures of sets of feature vectors [N, D]."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

NEIGHBOURS = 3


def text_match(images: Tensor, texts: Tensor) -> float:
    """CLIPScore from 0 to 1: each image's cosine with the nearest of the texts. Both are unit vectors."""
    return float((images @ texts.T).amax(1).clamp_min(0).mean())


def diversity(features: Tensor) -> float:
    """The mean cosine distance between two of them, which is also their variance as unit vectors."""
    return float(normalize(features).var(0).sum())


def kernel_distance(real: Tensor, made: Tensor) -> float:
    """KID, over as many as both sets have. Scaling to unit variance makes it comparable between networks."""
    from torchmetrics.image.kid import poly_mmd  # takes seconds

    count = min(len(real), len(made))
    real, made = (normalize(x[:count].double()) * x.shape[1] ** 0.5 for x in (real, made))
    return float(poly_mmd(real, made))


def frechet_distance(real: Tensor, made: Tensor) -> float:
    """FID's formula, on these features."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    given = nn.Identity()
    given.num_features = real.shape[1]  # type: ignore[assignment]
    metric = FrechetInceptionDistance(given)
    metric.update(real.cpu(), real=True)
    metric.update(made.cpu(), real=False)
    return float(metric.compute())


def coverage(reference: Tensor, others: Tensor) -> float:
    """The share of `others` on the reference's manifold: precision if that is the real set, and otherwise recall."""
    kth = min(NEIGHBOURS + 1, len(reference))  # the nearest is itself
    radii = torch.cat([torch.cdist(part, reference).kthvalue(kth).values for part in reference.split(1024)])
    return float(
        torch.cat([(torch.cdist(part, reference) <= radii).any(1) for part in others.split(1024)]).float().mean()
    )
