"""Measures of sets of feature vectors [N, D]."""

from collections import Counter
from collections.abc import Sequence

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


def diversity_at_any_pose(features: Tensor, angles: Tensor) -> float:
    """Their variance as unit vectors, less what a cubic in the yaw and pitch [N, 2] explains."""
    yaw, pitch = (angles.to(features).double() / 90).T
    pose = torch.stack([yaw**i * pitch**j for i in range(4) for j in range(4 - i)], 1)
    units = normalize(features).double()
    return float((units - pose @ (torch.linalg.pinv(pose) @ units)).var(0).sum())


def look_carried(before: Tensor, after: Tensor) -> float:
    """Do seeds that were alike stay alike? The correlation of pairs' cosines: 1 if wholly, 0 if no more than chance."""
    first, second = torch.triu_indices(len(before), len(before), 1, device=before.device)
    units = (normalize(x - x.mean(0)) for x in (before, after))
    cosines = torch.stack([(x @ x.T)[first, second] for x in units])
    return float(cosines.corrcoef()[0, 1].nan_to_num()) if len(first) > 1 else 0.0


def class_shares(features: Tensor, examples: Tensor, labels: Sequence[str]) -> dict[str, float]:
    """The share of `features` whose nearest example has each label. Both are unit vectors."""
    found = Counter(labels[row] for row in (features @ examples.T).argmax(1).tolist())
    return {label: round(found[label] / len(features), 4) for label in labels}
