"""Each row of the benchmark: a stage of a shortened recipe, and the stages that it needs."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

from podia.bench.cgnerf import time_cgnerf
from podia.bench.peers import ppd_training, translation
from podia.bench.timing import WARM_STEPS, Stopwatch, TimedJob
from podia.bench.weights import write_models
from podia.errors import InputError, PodiaError
from podia.flows.planning import make_plan, require_gpu, resolve
from podia.flows.recipe import Recipe
from podia.flows.request import Request
from podia.models.diffusion.denoiser import Schedule
from podia.models.eg3d.finetune import FinetuneConfig
from podia.models.files import Snapshot
from podia.models.fit.config import FitConfig
from podia.models.mesh import bare_mesh
from podia.models.paint import finished_mesh
from podia.models.training import CHECKPOINT_SECONDS
from podia.models.views import Subject
from podia.presets import read_settings, validate
from podia.storage.store import scratch_folder
from podia.tasks import fit
from podia.tasks.depth import depth
from podia.tasks.finetune import finetune
from podia.tasks.job import Job
from podia.tasks.pairs import pairs
from podia.tasks.ppd import ppd
from podia.tasks.progress import log
from podia.tasks.references import Output
from podia.tasks.render import render
from podia.tasks.synthesize import synthesize

ROWS = ("finetune", "fast", "translate", "ppd", "render", "mesh", "prompt", "cgnerf")
KEYS = (
    *("finetune_s_per_kimg", "finetune_peak_gib", "translate_s_per_image", "ppd_images_per_s"),
    *("render_ms_per_image", "mesh_s", "compile_s", "prompt_minutes", "cgnerf_s_per_step"),
    *("fast_s_per_kimg", "fast_prompt_minutes", "first_prompt_minutes"),
)
PROMPT = "a horse"
RENDERED, TRANSLATED, PAIRED, STEPS = 1000, 200, 4, 64  # how much work is timed
SHORT_TARGETS, SHORT_STEPS = 25, 16  # of the real prompt that is extrapolated

Figures = dict[str, float]


def benchmark(
    rows: Sequence[str] = (), *, preset: str = "full", peers: bool = True, device: str | None = None
) -> dict[str, Any]:
    """Times these rows, or all of them. Every key is there, and is None if its row was not asked for."""
    if unknown := [row for row in rows if row not in ROWS]:
        raise InputError(f"There is no row {unknown[0]!r}. Choose from: {', '.join(ROWS)}.")
    if (recipe := validate(Recipe, read_settings(preset))).needs_dataset:
        raise InputError(f"The preset {preset} has no prompt to time. Choose full or mini.")
    chosen = torch.empty(0, device=require_gpu(recipe.needs_gpu, device)).device  # with its index: it stays one GPU
    name = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else f"cpu, {torch.get_num_threads()} threads"
    results: dict[str, Any] = {"device": name, "torch": torch.__version__, "preset": preset} | dict.fromkeys(KEYS)
    with scratch_folder() as folder:
        bench = cache(lambda: Bench(preset, recipe, chosen, folder, peers))
        for row in dict.fromkeys(rows or ROWS):
            timed = time_cgnerf(preset, chosen, peers) if row == "cgnerf" else getattr(bench(), f"time_{row}")()
            figures = {key: float(f"{value:.4g}") for key, value in timed.items()}
            log.info("%s: %s", row, json.dumps(figures))
            results |= figures
    return results | {"prompt_minutes_is": "extrapolated from a shortened adapt, with the shared stages cached"}


class Bench:
    def __init__(self, preset: str, recipe: Recipe, device: torch.device, folder: Path, with_peers: bool) -> None:
        self.preset, self.whole, self.device, self.folder, self.watch = preset, recipe, device, folder, Stopwatch()
        self.with_peers, self.job = with_peers, partial(TimedJob, watch=self.watch)
        series = 2 + recipe.pairs.source.translations + recipe.pairs.other.translations
        self.settings: dict[str, Any] = {
            "render.count": RENDERED,
            "pairs.count": PAIRED,
            "ppd.epochs": (WARM_STEPS + STEPS - 0.5) * recipe.ppd.batch / (PAIRED * series),
            "synthesize.count": TRANSLATED,
            "finetune.kimg": self._kimg(WARM_STEPS + STEPS),
            "finetune.blur_share": 1,  # or the blur would be over before the stopwatch starts
        }
        if not all(Path(location).exists() for _, location in recipe.models):
            log.info("Making models of the published sizes, with random weights")
            self.settings |= {f"models.{role}": path for role, path in write_models(folder, device).items()}
        request = Request(prompt=PROMPT, preset=preset, settings=self.settings)
        self.plan = make_plan(request, str(folder / "store"), str(device))
        self.recipe, self.run, self.models = self.plan.recipe, self.plan.run, self.plan.models

    def _kimg(self, steps: int) -> float:
        return (steps - 0.5) * self.whole.finetune.batch / 1000  # a run's steps are rounded up

    def _pace(self, made: Output) -> float:
        return self.watch[made.name]

    @cached_property
    def sources(self) -> Output:
        return render.alone(self.job, self.run, self.recipe.render, self.models.source)

    @cached_property
    def depths(self) -> Output:
        return depth.alone(self.job, self.run, self.sources, self.models.depth_guided)

    @cached_property
    def specialised(self) -> Output:
        run, recipe, models = self.run, self.recipe, self.models
        sources, depths = self.sources.first(PAIRED), self.depths.first(PAIRED)
        examples = pairs.alone(Job, run, recipe.pairs, sources, models.source, models.other, models.general)
        return ppd.alone(self.job, run, recipe.ppd, examples, depths, models.depth_guided, models.general)

    @cached_property
    def seconds_per_image(self) -> float:
        inputs = self.sources.first(TRANSLATED), self.depths.first(TRANSLATED), self.specialised, self.models.general
        return self._pace(synthesize.alone(self.job, self.run, self.recipe.synthesize, self.plan.texts, *inputs))

    @cached_property
    def fine_tuning(self) -> Figures:
        """Source images stand in for targets."""
        targets, on_gpu = self.sources, self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        config = self.recipe.finetune
        assert isinstance(config, FinetuneConfig)
        finetune.alone(self.job, self.run, config, targets, self.models.source, self.models.discriminator)
        memory = {"finetune_peak_gib": torch.cuda.max_memory_allocated(self.device) / 2**30} if on_gpu else {}
        return {"finetune_s_per_kimg": 1000 * self.watch["finetune"] / self.recipe.finetune.batch} | memory

    @cached_property
    def fitting(self) -> tuple[float, float]:
        """The fast recipe's seconds for a kimg, and for its whole stage. Source images stand in for targets."""
        whole = validate(Recipe, read_settings(self.preset, overrides={"fast": True})).finetune
        assert isinstance(whole, FitConfig)
        short = whole.model_copy(update={"kimg": (WARM_STEPS + STEPS - 0.5) * whole.batch / 1000})
        encoder = resolve(self.recipe, ["perceptual"])["perceptual"] if whole.needs_encoder else None
        job = partial(TimedJob, watch=(watch := Stopwatch()))
        made = fit.finetune.alone(job, self.run, short, 0, self.sources, self.models.source, encoder)
        pace = 1000 * watch["finetune"] / whole.batch
        return pace, (made.seconds or 0) + pace * (whole.kimg - short.kimg)

    def time_fast(self) -> Figures:
        return {"fast_s_per_kimg": self.fitting[0]}

    def time_finetune(self) -> Figures:
        return self.fine_tuning

    def time_translate(self) -> Figures:
        return self._beside_peers("translate_s_per_image", self.seconds_per_image, translation)

    def time_ppd(self) -> Figures:
        pace = self._pace(self.specialised)
        return self._beside_peers("ppd_images_per_s", self.recipe.ppd.batch / pace, ppd_training)

    def _beside_peers(self, key: str, ours: float, peer: Callable[..., float]) -> Figures:
        figures = {key: ours}
        for name in ("stock", "compiled") if self.with_peers else ():
            log.info("%s is %.4g; now with %s diffusers", key, ours, name)
            figures[f"{key}_{name}_diffusers"] = peer(self.plan, compiled=name == "compiled")
        return figures

    def time_render(self) -> Figures:
        return {"render_ms_per_image": 1000 * self._pace(self.sources)}

    def time_mesh(self) -> Figures:
        """From a seed to the grid and its surface, and then to a decimated, coloured mesh. The first is a warm-up."""
        generator = Snapshot(self.models.source.path).generator(self.device)
        for _ in range(2):
            with self.watch.time("mesh", 1, self.device):
                mesh = bare_mesh(Subject.of_seed(generator, 0), self.recipe.export.mesh)
        with self.watch.time("finished", 1, self.device):
            finished_mesh(Subject.of_seed(generator, 0), self.recipe.export.mesh)
        return {"mesh_s": self.watch["mesh"], "finished_mesh_s": self.watch["finished"], "mesh_faces": len(mesh.faces)}

    def time_prompt(self) -> Figures:
        """Runs `podia adapt` with the compiler's cache empty and then warm, and adds the work that was left out."""
        finetuning = self.fine_tuning["finetune_s_per_kimg"] * (self.whole.finetune.kimg - self._kimg(SHORT_STEPS))
        checkpoints = finetuning // CHECKPOINT_SECONDS * self.watch["checkpoint"]
        translating = self.seconds_per_image * (self.whole.synthesize.count - SHORT_TARGETS)
        cold, warm = self._adapt("a horse"), self._adapt("a rabbit")
        minutes = (warm + translating + finetuning + checkpoints) / 60
        return {
            "compile_s": cold - warm,
            "short_prompt_s": warm,
            "prompt_minutes": minutes,
            "fast_prompt_minutes": (warm + translating + self.fitting[1]) / 60,
            "first_prompt_minutes": minutes + (cold - warm + self._shared_seconds()) / 60,
        }

    def _shared_seconds(self) -> float:
        """The stages that only the first prompt runs, at the measured rates."""
        whole, paired = self.whole, self.whole.pairs
        translations = paired.count * (paired.source.translations + paired.other.translations)
        schedule = Schedule.load(self.models.general.path)
        depth_of_noise = len(paired.sampling.timesteps(schedule)) / len(whole.synthesize.sampling.timesteps(schedule))
        ppd_steps = whole.ppd.epochs * (translations + 2 * paired.count) / whole.ppd.batch
        return (
            self._pace(self.sources) * (whole.render.count + 2 * paired.count)
            + self._pace(self.depths) * whole.render.count
            + self.seconds_per_image * depth_of_noise * translations
            + self._pace(self.specialised) * ppd_steps
        )

    def _adapt(self, prompt: str) -> float:
        short = self.settings | {"synthesize.count": SHORT_TARGETS, "finetune.kimg": self._kimg(SHORT_STEPS)}
        command = [sys.executable, "-m", "podia", "adapt", prompt, "--preset", self.preset, "--store", self.run.store]
        command += ["--device", self.run.device, *(f"--set={key}={json.dumps(x)}" for key, x in short.items())]
        # Its own Prefect and its own cache, so that the user's are neither used nor changed.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment |= {"PREFECT_HOME": str(self.folder / "prefect"), "TRITON_CACHE_DIR": str(self.folder / "triton")}
        with self.watch.time(prompt, 1, self.device):
            if subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=False).returncode:
                raise PodiaError("The shortened adapt failed, for the reason above.")
        return self.watch[prompt]
