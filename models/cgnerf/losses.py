"""The matching-aware adversarial loss, and the terms of the pose-consistent diversity loss."""

import torch
from torch import Tensor

from podia.models.eg3d.losses import looks_fake, looks_real

PENALTY_POWER = 6


def matching_loss(real: Tensor, mismatched: Tensor, fake: Tensor) -> Tensor:
    """The discriminator's, from its logits [N] on the three kinds of pair."""
    return looks_real(real) + (looks_fake(mismatched) + looks_fake(fake)) / 2


def matching_penalty(logits: Tensor, images: Tensor, matching: Tensor) -> Tensor:
    """On the gradients of real, matched logits with respect to both of the pair."""
    of_image, of_condition = torch.autograd.grad(logits.sum(), (images, matching), create_graph=True)
    penalty: Tensor = ((of_image.flatten(1).norm(dim=1) + of_condition.norm(dim=1)) ** PENALTY_POWER).mean()
    return penalty


def pose_distance(angles: Tensor, others: Tensor) -> Tensor:
    """Between yaws and pitches [N, 2], in radians."""
    return (1 - (angles - others).cos()).mean()


def diversity(images: Tensor, others: Tensor) -> Tensor:
    """Between images of one condition and camera, but other codes."""
    return (images - others).abs().mean()
