"""How good an adaptation is: in figures, and in plain words where it has failed."""

from collections.abc import Iterable, Iterator
from itertools import chain
from statistics import fmean
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from podia.config import Config, Probability
from podia.models.cameras import PoseRange
from podia.models.encoders import Clip, load_encoder
from podia.models.files import Snapshot
from podia.models.images import to_pictures
from podia.models.mesh import MeshConfig, NoSurfaceError, bare_mesh
from podia.models.metrics import distributions, geometry
from podia.models.metrics.pose import PoseProbe
from podia.models.metrics.problems import problems
from podia.models.mini.evaluation import kinds_named, shape_errors, shares
from podia.models.mini.judge import Judge
from podia.models.radiance import Generator3D
from podia.models.seeding import stream
from podia.models.views import TRUNCATION, Subject, render_seeds
from podia.storage.manifest import Figures
from podia.storage.shards import rows_of, write_shard
from podia.tasks.job import SHOWN, Job
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage

STUDY_IMAGES = 30
SAMPLES, SHAPES = "samples.parquet", "shapes.parquet"

Shots = Iterator[tuple[Tensor, Tensor]]  # batches of images [N, 3, R, R], with their true yaw and pitch [N, 2]


class EvaluateConfig(Config):
    count: Annotated[int, Field(ge=8, le=50_000)] = 1000
    """Seeds, each at a random pose. A quarter as many are also seen from the front, for diversity."""
    shapes: Annotated[int, Field(ge=1, le=1000)] = 8
    """Seeds whose geometry is measured."""
    probe: Annotated[int, Field(ge=2, le=5000)] = 300
    """Renders of each of the two source generators, on which the pose estimate is fitted."""
    truncation: Probability = TRUNCATION


@stage(version=2)
@torch.no_grad()
def evaluate(
    job: Job,
    config: EvaluateConfig,
    poses: PoseRange,
    texts: list[str],
    adapted: Output | Model,
    targets: Output | None,
    generator: Model,
    other_generator: Model,
    clip: Model,
    features: Model,
    pose: Model,
    judge: Model | None,
) -> Figures:
    """Measures text match, diversity, distance to the targets, pose, consistency between views and flatness."""
    with job.folder_of(adapted) as folder:
        result, source = Snapshot(folder).generator(job.device), Snapshot(generator.path).generator(job.device)
    reader, encoder = Clip(clip.path, job.device), load_encoder(features.path, job.device)
    probe = fit_probe(job, pose, (generator, other_generator), poses, config.probe)
    truth, wanted = Judge.load(judge.path) if judge else None, reader.embed_texts(texts)

    def observe(shots: Shots) -> dict[str, Tensor]:
        batches = [
            {"clip": reader.embed(images), "features": encoder.embed(images), "yaw": angles[:, 0]}
            | {"estimate": probe(images)[:, 0]}
            | (truth.verdict(images)._asdict() if truth else {})
            for images, angles in shots
        ]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def frontal(network: Generator3D) -> tuple[float, float]:
        shots = _shots(job, network, PoseRange(yaw=0, pitch=0), config.count // 4, config.truncation)
        seen = [(reader.embed(images), encoder.embed(images)) for images, _ in shots]
        vectors, described = map(torch.cat, zip(*seen, strict=True))
        return distributions.text_match(vectors, wanted), distributions.diversity(described)

    made, kinds = observe(_shots(job, result, poses, config.count, config.truncation)), kinds_named(texts)
    figures: Figures = {"text_match": distributions.text_match(made["clip"], wanted), "diversity": frontal(result)[1]}
    figures["source_text_match"], figures["source_diversity"] = frontal(source)
    figures |= _likeness(made, kinds)
    if targets and targets.row_count > 1:
        real = observe(_target_shots(job, targets, config.count))
        figures["kernel_distance"] = distributions.kernel_distance(real["features"], made["features"])
        figures |= {f"targets_{name}": value for name, value in _likeness(real, kinds).items()}
    shapes = [
        _geometry(Subject.of_seed(result, n, config.truncation), poses, kinds if truth else [])
        for n in range(config.shapes)
    ]
    figures |= {name: _mean(shape[name] for shape in shapes) for name in shapes[0]}
    figures = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}

    figures["problems"] = list(problems(figures, frontal_error=poses.yaw / 2))
    for problem in figures["problems"] if isinstance(adapted, Output) else ():  # nobody can mend the source's
        log.warning("%s", problem)
    _save_samples(job, result, poses, config.truncation)
    networks = {"clip": clip, "features": features, "pose": pose} | ({"judge": judge} if judge else {})
    protocol = {role: f"{model.name} ({model.digest[:16]})" for role, model in networks.items()}
    return figures | {"protocol": protocol | config.model_dump() | {"cameras": poses.model_dump()}}


def fit_probe(job: Job, encoder: Model, generators: Iterable[Model], poses: PoseRange, count: int) -> PoseProbe:
    networks = (Snapshot(model.path).generator(job.device) for model in generators)
    examples = chain.from_iterable(_shots(job, network, poses, count, 1, "probe") for network in networks)
    return PoseProbe(load_encoder(encoder.path, job.device), examples)


def _shots(
    job: Job, generator: Generator3D, poses: PoseRange, count: int, truncation: float, purpose: str = ""
) -> Shots:
    angles = torch.stack(poses.angles(torch.rand(count, 2, generator=stream("evaluate", purpose))), 1)

    def shoot(part: slice) -> tuple[Tensor, Tensor]:
        cameras = generator.config.rig.cameras(*angles[part].T)
        return render_seeds(generator, range(count)[part], cameras, truncation).float().clamp(-1, 1), angles[part]

    with job.progress(f"{job.spec.stage} ({purpose or 'renders'})", count) as report:
        done = 0
        for images, chosen in job.batch("render").over(count, shoot):
            yield images, chosen
            report(done := done + len(images))


def _target_shots(job: Job, targets: Output, count: int) -> Shots:
    size = job.batch("depth").size
    for rows in job.read(targets.first(count).files):
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            yield job.images(part), torch.tensor([[row["yaw"], row["pitch"]] for row in part])


def _likeness(seen: dict[str, Tensor], kinds: list[str]) -> Figures:
    """With a judge the yaw error is the true one, and otherwise it is the estimate."""
    estimated = float((seen["estimate"] - seen["yaw"]).abs().mean())
    figures: Figures = {"yaw_error_deg": estimated, "estimated_yaw_error_deg": estimated}
    if "kinds" not in seen:
        return figures
    found = shares(seen["kinds"])
    return figures | {
        "yaw_error_deg": float((seen["judged_yaw"] - seen["yaw"]).abs().mean()),
        "right_species": float(sum(found.get(kind, 0) for kind in kinds)),
        "species": found,
    }


def _geometry(subject: Subject, poses: PoseRange, kinds: list[str]) -> dict[str, float | None]:
    rig = subject.generator.config.rig
    front, side = rig.cameras(torch.tensor([0, max(5, poses.yaw / 2)])).to(subject.ws.device).split(1)
    ahead, aside = subject.view(front), subject.view(side)
    figures: dict[str, float | None] = {
        "view_error": float(geometry.view_error(ahead, front, aside, side)),
        "flatness": float(geometry.flatness(ahead, front)),
    }
    try:
        errors = shape_errors(bare_mesh(subject, MeshConfig()), kinds) if kinds else (None, None)
    except NoSurfaceError:
        errors = (None, None)
    return figures | dict(zip(("shape_error", "shape_missed"), errors, strict=True))


def _mean(values: Iterable[float | None]) -> float | None:
    """None if any is, because a mean of the others would flatter the generator."""
    listed = list(values)
    return None if None in listed else fmean(value or 0.0 for value in listed)


def _save_samples(job: Job, generator: Generator3D, poses: PoseRange, truncation: float) -> None:
    """The same seeds and poses for every method, for `podia compare`."""
    pictures = [x for images, _ in _shots(job, generator, poses, STUDY_IMAGES, truncation) for x in to_pictures(images)]
    cameras = generator.config.rig.cameras(poses.yaw * torch.tensor([-1.0, 0, 1]))
    shapes = list(Subject.of_seed(generator, 0, truncation).shapes(cameras, max(128, generator.config.resolution // 2)))
    write_shard(job.folder / SAMPLES, rows_of(image=pictures))
    write_shard(job.folder / SHAPES, rows_of(image=shapes))
    job.show([*pictures[: SHOWN - len(shapes)], *shapes])
