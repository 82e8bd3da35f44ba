"""How good an adaptation is: in figures, and in plain words where it has failed."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from podia.config import Config, Probability
from podia.models.cameras import PoseRange
from podia.models.encoders import Clip, Encoder, EncoderSize, load_encoder
from podia.models.files import Snapshot
from podia.models.images import to_pictures
from podia.models.mesh import MeshConfig, NoSurfaceError, bare_mesh, without_specks
from podia.models.metrics import distributions, geometry
from podia.models.metrics.detail import detail, spots
from podia.models.metrics.pose import PoseProbe
from podia.models.metrics.problems import problems
from podia.models.metrics.topology import defects
from podia.models.mini.evaluation import kinds_named, shape_errors, shares
from podia.models.mini.judge import Judge
from podia.models.radiance import Generator3D
from podia.models.views import TRUNCATION, Subject
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of, write_shard
from podia.tasks.job import SHOWN, Job
from podia.tasks.progress import log
from podia.tasks.references import Model, Output
from podia.tasks.shots import Shots, fit_probe, random_shots, sample_rows, shots_from
from podia.tasks.stage import stage

STUDY_IMAGES = 30
SAMPLES, SHAPES = "samples.parquet", "shapes.parquet"
FRONTAL = PoseRange(yaw=0, pitch=0)
FEWEST_TO_COMPARE = 50  # targets, below which their detail and diversity are mostly chance

Observations = dict[str, Tensor]  # each [N, ...]


class EvaluateConfig(Config):
    count: Annotated[int, Field(ge=8, le=50_000)] = 1000
    """Seeds, each at a random pose and at a target's. A quarter as many are also seen from the front."""
    shapes: Annotated[int, Field(ge=1, le=1000)] = 8
    """Seeds whose geometry is measured."""
    probe: Annotated[int, Field(ge=2, le=5000)] = 300
    """Renders of each of the two source generators, on which the pose estimate is fitted."""
    truncation: Probability = TRUNCATION
    size: EncoderSize = None
    """At which `models.features` sees the images."""


@dataclass
class Observer:
    """The networks that look at images. One that could not be trusted on these is None."""

    encoder: Encoder
    clip: Clip | None = None
    probe: PoseProbe | None = None
    judge: Judge | None = None

    def __call__(self, shots: Shots) -> Observations:
        batches = [self._observe(images) | {"angles": angles} for images, angles in shots]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def _observe(self, images: Tensor) -> Observations:
        seen = {"features": self.encoder.embed(images), "spots": spots(images).cpu()}
        if self.clip:
            seen["clip"] = self.clip.embed(images)
        if self.probe:
            seen["estimate"] = self.probe(images)[:, 0]
        if self.judge:
            seen |= self.judge.verdict(images)._asdict()
        return seen


@stage(version=3)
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
    clip: Model | None,
    features: Model,
    pose: Model | None,
    judge: Model | None,
) -> Figures:
    """Measures text match, diversity, detail, distance to the targets, pose, and the shape's soundness."""
    with job.folder_of(adapted) as folder:
        result = Snapshot(folder).generator(job.device)
    source = Snapshot(generator.path).generator(job.device)
    observe = Observer(
        encoder=load_encoder(features.path, job.device, config.size),
        clip=Clip(clip.path, job.device) if clip else None,
        probe=fit_probe(job, pose, (generator, other_generator), poses, config.probe) if pose else None,
        judge=Judge.load(judge.path) if judge else None,
    )
    kinds = kinds_named(texts) if judge else []

    figures = _against_source(job, config, Observer(observe.encoder), result, source)
    if clip or pose or judge:
        made = observe(random_shots(job, result, poses, config.count, config.truncation))
        figures |= _likeness(made, kinds)
        if observe.clip:
            before = random_shots(job, source, poses, config.count // 4, config.truncation)
            figures |= _against_texts(observe.clip, texts, made["clip"], before)
    if targets and targets.row_count > 1:
        figures |= _against_targets(job, config, observe, result, targets, texts, kinds)
    shapes = [_geometry(Subject.of_seed(result, n, config.truncation), poses, kinds) for n in range(config.shapes)]
    figures |= {name: _mean(shape[name] for shape in shapes) for name in shapes[0]}
    figures = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}

    figures["problems"] = list(problems(figures, frontal_error=poses.yaw / 2))
    for problem in figures["problems"] if isinstance(adapted, Output) else ():  # nobody can mend the source's
        log.warning("%s", problem)
    _save_samples(job, result, poses, config.truncation)
    networks = {"clip": clip, "features": features, "pose": pose, "judge": judge}
    protocol = {role: f"{model.name} ({model.digest[:16]})" for role, model in networks.items() if model}
    return figures | {"protocol": protocol | config.model_dump() | {"cameras": poses.model_dump()}}


def _against_source(
    job: Job, config: EvaluateConfig, observe: Observer, result: Generator3D, source: Generator3D
) -> Figures:
    before, after = (
        observe(random_shots(job, network, FRONTAL, config.count // 4, config.truncation))["features"]
        for network in (source, result)
    )
    return {
        "diversity": distributions.diversity(after),
        "source_diversity": distributions.diversity(before),
        "look_carried": distributions.look_carried(before, after),
    }


def _against_texts(clip: Clip, texts: list[str], made: Tensor, source_shots: Shots) -> Figures:
    wanted = clip.embed_texts(texts)
    before = torch.cat([clip.embed(images) for images, _ in source_shots])
    return {
        "text_match": distributions.text_match(made, wanted),
        "source_text_match": distributions.text_match(before, wanted),
    } | ({"subclass_shares": distributions.class_shares(made, wanted, texts)} if len(texts) > 1 else {})


def _against_targets(
    job: Job,
    config: EvaluateConfig,
    observe: Observer,
    result: Generator3D,
    targets: Output,
    texts: list[str],
    kinds: list[str],
) -> Figures:
    """The renders are from the targets' own cameras, so that a difference in poses is not taken for one in looks."""
    labels: list[Row] = []

    def target_shots() -> Shots:
        for rows in sample_rows(job, targets, config.count):
            labels.extend({"camera": row["camera"], "text": row.get("text")} for row in rows)
            images = job.images(rows, result.config.resolution)
            yield images, torch.tensor([[row["yaw"], row["pitch"]] for row in rows])

    real = observe(target_shots())
    cameras, angles = torch.tensor([row["camera"] for row in labels]), real["angles"]
    made = Observer(observe.encoder)(shots_from(job, result, cameras, angles, config.truncation))
    figures: Figures = {"kernel_distance": distributions.kernel_distance(real["features"], made["features"])}
    figures |= {f"targets_{name}": value for name, value in _likeness(real, kinds).items()}
    if len(labels) < FEWEST_TO_COMPARE:
        return figures
    of_targets, of_renders = (distributions.diversity_at_any_pose(x["features"], angles) for x in (real, made))
    figures["relative_diversity"] = of_renders / max(of_targets, 1e-9)
    figures["detail"] = detail(real["spots"], made["spots"], angles[:, 0])
    figures["targets_yaw_spread_deg"] = float(angles[:, 0].std())
    if len(texts) > 1 and {*texts} == {row["text"] for row in labels}:  # a surer guide than CLIP's reading of them
        subclasses = [row["text"] for row in labels]
        figures["subclass_shares"] = distributions.class_shares(made["features"], real["features"], subclasses)
    return figures


def _likeness(seen: Observations, kinds: list[str]) -> Figures:
    """With a judge the yaw error is the true one, and otherwise it is the estimate."""
    yaw, figures = seen["angles"][:, 0], Figures()
    if "estimate" in seen:
        figures["yaw_error_deg"] = figures["estimated_yaw_error_deg"] = float((seen["estimate"] - yaw).abs().mean())
    if "kinds" in seen:
        found = shares(seen["kinds"])
        figures["yaw_error_deg"] = float((seen["judged_yaw"] - yaw).abs().mean())
        figures |= {"right_species": float(sum(found.get(kind, 0) for kind in kinds)), "species": found}
    return figures


def _geometry(subject: Subject, poses: PoseRange, kinds: list[str]) -> dict[str, float | None]:
    rig = subject.generator.config.rig
    front, side = rig.cameras(torch.tensor([0, max(5, poses.yaw / 2)])).to(subject.ws.device).split(1)
    ahead, aside = subject.view(front), subject.view(side)
    figures: dict[str, float | None] = {
        "view_error": float(geometry.view_error(ahead, front, aside, side)),
        "flatness": float(geometry.flatness(ahead, front)),
    } | dict.fromkeys(("holes", "floaters", "shape_error", "shape_missed"))
    try:
        mesh = bare_mesh(subject, MeshConfig(), specks=True)
    except NoSurfaceError:
        return figures
    if kinds:
        figures["shape_error"], figures["shape_missed"] = shape_errors(without_specks(mesh), kinds)
    return figures | defects(mesh)._asdict()


def _mean(values: Iterable[float | None]) -> float | None:
    """None if any is, because a mean of the others would flatter the generator."""
    listed = list(values)
    return None if None in listed else fmean(value or 0.0 for value in listed)


def _save_samples(job: Job, generator: Generator3D, poses: PoseRange, truncation: float) -> None:
    """The same seeds and poses for every method, for `podia compare`."""
    shots = random_shots(job, generator, poses, STUDY_IMAGES, truncation)
    pictures = [picture for images, _ in shots for picture in to_pictures(images)]
    cameras = generator.config.rig.cameras(poses.yaw * torch.tensor([-1.0, 0, 1]))
    shapes = list(Subject.of_seed(generator, 0, truncation).shapes(cameras, max(128, generator.config.resolution // 2)))
    write_shard(job.folder / SAMPLES, rows_of(image=pictures))
    write_shard(job.folder / SHAPES, rows_of(image=shapes))
    job.show([*pictures[: SHOWN - len(shapes)], *shapes])
