"""Volume rendering of any field: where to sample along rays, and how to composite the samples."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor
from torch.nn.functional import pad

from podia.config import Config
from podia.models.devices import points_per_call
from podia.models.kernels import twin_of

SURFACE_DENSITY = 10.0  # the raw density at which EG3D draws its surfaces

RadianceField = Callable[[Tensor], tuple[Tensor, Tensor]]  # points [N, M, 3] to raw density [N, M] and colour [N, F, M]


class Volume(Config):
    box: PositiveFloat = 1.0
    """The side of the cube that the field fills."""
    limits: tuple[float, float] | None = (2.25, 3.3)
    """Where rays start and end. None takes where each enters and leaves the box."""
    coarse_samples: Annotated[int, Field(ge=4, le=1024)] = 48
    fine_samples: Annotated[int, Field(ge=0, le=1024)] = 48
    even_in_disparity: bool = False
    white_background: bool = False

    @model_validator(mode="after")
    def _limits_are_ordered(self) -> Self:
        if self.limits and self.limits[0] >= self.limits[1]:
            raise ValueError("rays must start before they end")
        return self


class Composite(NamedTuple):
    colour: Tensor  # [N, F, R], weighted by opacity
    opacity: Tensor  # [N, R]
    depth: Tensor  # [N, R] along the ray; of no meaning where the opacity is tiny


def render_rays(
    field: RadianceField, origins: Tensor, directions: Tensor, volume: Volume, jitter: Tensor | None = None
) -> Composite:
    """Composites rays [N, R, 3]. `jitter` [N, R, coarse + fine] is uniform; without it samples sit mid-stratum."""

    if jitter is None:
        quantiles = (torch.arange(volume.fine_samples, device=origins.device) + 0.5) / volume.fine_samples
        jitter = pad(quantiles, (volume.coarse_samples, 0), value=0.5).expand(*directions.shape[:2], -1)
    coarse_jitter, fine_jitter = jitter.split([volume.coarse_samples, volume.fine_samples], -1)
    depths = _coarse_depths(origins, directions, volume, coarse_jitter)
    if not depths.is_cpu or torch.is_grad_enabled():
        return _trace(field, origins, directions, depths, fine_jitter)
    count = max(1, points_per_call(depths.device) // depths[:, 0].numel())
    pieces = zip(*(x.split(count, 1) for x in (directions, depths, fine_jitter)), strict=True)
    traced = [_trace(field, origins, *piece) for piece in pieces]
    return Composite(*(torch.cat(parts, -1) for parts in zip(*traced, strict=True)))


def _trace(field: RadianceField, origins: Tensor, directions: Tensor, depths: Tensor, quantiles: Tensor) -> Composite:
    """Samples at the coarse depths [N, R, S], and then at these quantiles of where they found matter."""

    def sample(depths: Tensor) -> tuple[Tensor, Tensor]:
        points = torch.addcmul(origins[:, :, None], depths[..., None], directions[:, :, None])
        density, colour = field(points.flatten(1, 2))
        return density.view_as(depths), colour.unflatten(2, depths.shape[1:])

    density, colour = sample(depths)
    if not quantiles.numel():
        return composite(depths, density, [colour])
    fine = _fine_depths(depths.detach(), _interval_weights(density.detach(), depths.detach()), quantiles)
    fine_density, fine_colour = sample(fine)
    return composite(torch.cat([depths, fine], -1), torch.cat([density, fine_density], -1), [colour, fine_colour])


def composite(depths: Tensor, density: Tensor, colours: list[Tensor]) -> Composite:
    """Samples [N, R, S] in any order, with their colours [N, F, R, S] in consecutive pieces along S."""
    ordered, order = depths.sort(-1)
    intervals = _interval_weights(density.gather(-1, order), ordered)
    # An interval's weight is shared by its two ends. Unsorting the weights saves sorting the far larger colours.
    weights = torch.zeros_like(depths).scatter(-1, order, _midpoints(pad(intervals, (1, 1))))
    pieces = weights.split([colour.shape[-1] for colour in colours], -1)
    first, *others = map(blend, colours, pieces)
    opacity = weights.sum(-1)
    depth = torch.where(opacity > 1e-6, (weights * depths).sum(-1) / opacity.clamp_min(1e-6), ordered[..., -1])
    return Composite(sum(others, first), opacity, depth)


@twin_of("blend")
def blend(colour: Tensor, weights: Tensor) -> Tensor:
    """Colours [N, F, R, S] and weights [N, R, S] to their sum [N, F, R] along each ray."""
    return (colour * weights[:, None]).sum(-1)


class _Softplus(torch.autograd.Function):
    """torch's own spends most of a CPU render in log1p, whose accuracy near zero is of no use here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().sub_(x.abs().sigmoid_().log_())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.sigmoid(x).mul_(gradient)


def softplus(x: Tensor) -> Tensor:
    result: Tensor = _Softplus.apply(x) if x.is_cpu else torch.nn.functional.softplus(x)
    return result


def _midpoints(x: Tensor) -> Tensor:
    return (x[..., :-1] + x[..., 1:]) / 2


def _running_total(x: Tensor) -> Tensor:
    """[..., S] to [..., S + 1], from zero. A product, because a GPU's cumsum is ten times slower on short rows."""
    with torch.autocast(x.device.type, enabled=False):
        return x @ x.new_ones(x.shape[-1], x.shape[-1] + 1).triu(1)


def _interval_weights(density: Tensor, depths: Tensor) -> Tensor:
    """How much of each ray stops between neighbouring sorted samples: [N, R, S] to [N, R, S - 1]."""
    thickness = softplus(_midpoints(density) - 1) * depths.diff(dim=-1)
    # Capped where no light is left anyway, because denormal numbers are many times slower on CPUs.
    transmitted = (-_running_total(thickness).clamp_max(25)).exp()
    return -transmitted.diff(dim=-1)


def _coarse_depths(origins: Tensor, directions: Tensor, volume: Volume, jitter: Tensor) -> Tensor:
    near, far = volume.limits or _box_limits(origins, directions, volume.box)
    fraction = (torch.arange(volume.coarse_samples, device=jitter.device) + jitter) / (volume.coarse_samples - 1)
    if volume.even_in_disparity:
        return 1 / (1 / near + fraction * (1 / far - 1 / near))
    return near + fraction * (far - near)


def _box_limits(origins: Tensor, directions: Tensor, box: float) -> tuple[Tensor, Tensor]:
    """Entry and exit [N, R, 1]. Rays that miss span the entries of those that hit."""
    low, high = (-box / 2 - origins) / directions, (box / 2 - origins) / directions
    near, far = low.minimum(high).amax(-1, keepdim=True), low.maximum(high).amin(-1, keepdim=True)
    hits = far > near
    first = near.masked_fill(~hits, torch.inf).min().nan_to_num(posinf=0)
    last = near.masked_fill(~hits, -torch.inf).max().nan_to_num(neginf=0)
    return near.where(hits, first), far.where(hits, last)


def _fine_depths(depths: Tensor, weights: Tensor, quantiles: Tensor) -> Tensor:
    """Depths [N, R, M] at these quantiles of the coarse weights, widened by one interval each way."""
    mass = _midpoints(weights[..., :-1].maximum(weights[..., 1:])) + 0.01 + 1e-5
    cdf = _running_total(mass / mass.sum(-1, keepdim=True))
    edges = _midpoints(depths)
    above = torch.searchsorted(cdf, quantiles.contiguous(), right=True).clamp_max(mass.shape[-1])
    below = above - 1
    start = cdf.gather(-1, below)
    return edges.gather(-1, below).lerp(edges.gather(-1, above), (quantiles - start) / (cdf.gather(-1, above) - start))
