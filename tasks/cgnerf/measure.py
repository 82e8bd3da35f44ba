"""CG-NeRF on the test set, for each kind of condition."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from podia.config import Config
from podia.models.cgnerf.losses import diversity
from podia.models.cgnerf.training import PosePrior
from podia.models.devices import mixed_precision
from podia.models.encoders import load_encoder
from podia.models.files import Snapshot
from podia.models.images import from_bytes, to_pictures
from podia.models.metrics.distributions import coverage, frechet_distance
from podia.models.mini.judge import Judge
from podia.models.seeding import seeded
from podia.storage.manifest import Figures
from podia.tasks.cgnerf.prepare import read_examples
from podia.tasks.job import SHOWN, Job
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage


class MeasureConfig(Config):
    count: Annotated[int, Field(ge=2, le=50_000)] = 5000
    """The most test pictures to use. Each gives one sample, at a random pose, for each kind of condition."""


@stage(version=1)
@torch.no_grad()
def measure(
    job: Job,
    config: MeasureConfig,
    poses: PosePrior,
    trained: Output,
    pictures: Output,
    sets: Output,
    vectors: Output,
    encoder: Model,
    features: Model,
    judge: Model | None,
) -> Figures:
    """Reports the Fréchet distance, precision, recall and diversity, and with a judge the species and the pose."""
    with job.folder_of(trained) as folder:
        generator = Snapshot(folder).cgnerf(job.device)
    shape, network, batch = generator.config, load_encoder(features.path, job.device), job.batch("render")
    test = read_examples(job, "test", shape.resolution, shape.conditioning.kinds, pictures, sets, vectors, encoder)
    rows, truth = torch.arange(len(test.pixels))[: config.count], Judge.load(judge.path) if judge else None

    def over(work: Callable[[slice], Tensor]) -> Tensor:
        return torch.cat([part.cpu() for part in batch.over(len(rows), work)])

    @seeded("measure")
    def row_of(kind: str) -> tuple[Figures, Tensor]:
        angles, codes = poses.draw(len(rows)), torch.randn(2, len(rows), shape.z_dim)
        conditions, cameras = over(lambda part: test.conditions(rows[part], kind)), shape.rig.cameras(*angles.T)

        def render(z: Tensor) -> Tensor:
            with mixed_precision(job.device):
                styles = generator.styles(z.to(job.device), conditions.to(job.device))
                return over(lambda part: generator(styles[part], cameras[part]).image.clamp(-1, 1))

        made, again = map(render, codes)
        described = over(lambda part: network(made[part])[0])
        figures = {"frechet_distance": frechet_distance(real, described), "precision": coverage(real, described)}
        figures |= {"recall": coverage(described, real), "diversity": float(diversity(made, again)) / 2}
        if truth:
            seen, other, wanted = truth.verdict(made), truth.verdict(again), truth.verdict(originals)
            figures["right_species"] = float((seen.kinds == wanted.kinds).float().mean())
            figures["yaw_error_deg"] = float((seen.judged_yaw - angles[:, 0]).abs().mean())
            figures["pose_spread_deg"] = float((seen.judged_yaw - other.judged_yaw).abs().mean())
        return {"condition": kind} | {name: round(value, 4) for name, value in figures.items()}, made[:SHOWN]

    originals, results = from_bytes(test.pixels[rows]), list[tuple[Figures, Tensor]]()
    real = over(lambda part: network(originals[part])[0])
    with job.progress(job.spec.stage, len(shape.conditioning.kinds)) as report:
        for kind in shape.conditioning.kinds:
            report(len(results))
            results.append(row_of(kind))
    job.show(to_pictures(originals[:SHOWN]), *(to_pictures(made) for _, made in results))
    protocol = {"features": f"{features.name} ({features.digest[:16]})", "cameras": poses.model_dump()}
    return {"table": [row for row, _ in results], "images": len(rows), "protocol": protocol}


measure_warmup = measure.named("measure-warmup")
