"""Turn a text prompt into a 3D generator, with images, videos and meshes."""

import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from podia.errors import DivergedError, InputError, PodiaError

if TYPE_CHECKING:
    from podia.adaptation import Adaptation, adapt
    from podia.batches import batch, resume, serve
    from podia.bench.rows import benchmark
    from podia.comparison import compare
    from podia.conditioned import train_cgnerf
    from podia.datasets import export_dataset, import_dataset
    from podia.diagnosis import doctor
    from podia.generators import load_generator, mesh, render, video
    from podia.inversion import invert
    from podia.sampling import edit_cgnerf, sample_cgnerf
    from podia.study import votes
    from podia.upkeep import prune, runs, ui

_MODULES = {
    "adaptation": ("Adaptation", "adapt"),
    "batches": ("batch", "resume", "serve"),
    "bench.rows": ("benchmark",),
    "comparison": ("compare",),
    "study": ("votes",),
    "conditioned": ("train_cgnerf",),
    "diagnosis": ("doctor",),
    "sampling": ("edit_cgnerf", "sample_cgnerf"),
    "datasets": ("export_dataset", "import_dataset"),
    "generators": ("load_generator", "mesh", "render", "video"),
    "inversion": ("invert",),
    "upkeep": ("prune", "runs", "ui"),
}
__all__ = [
    "Adaptation", "DivergedError", "InputError", "PodiaError", "adapt", "batch", "benchmark", "compare",
    "doctor", "edit_cgnerf", "export_dataset", "import_dataset", "invert", "load_generator", "mesh", "prune", "render",
    "resume", "runs", "sample_cgnerf", "serve", "train_cgnerf", "ui", "video", "votes",
]  # fmt: skip


def _spinner() -> AbstractContextManager[object]:
    """On a terminal, for the seconds that PyTorch and Prefect take to import."""
    if "torch" in sys.modules or not (sys.stderr and sys.stderr.isatty()):
        return nullcontext()
    from rich import console, live, spinner

    shown, stderr = spinner.Spinner("dots", "Loading"), console.Console(stderr=True)
    return live.Live(shown, console=stderr, transient=True, redirect_stdout=False, redirect_stderr=False)


def __getattr__(name: str) -> Any:
    """Imports each part on first use, so that `podia --help` is instant and `podia runs` needs no torch."""
    for module, names in _MODULES.items():
        if name in names:
            import_module("podia.tasks")  # turns Prefect's telemetry off before anything imports it
            with _spinner():
                return getattr(import_module(f"podia.{module}"), name)
    raise AttributeError(f"module 'podia' has no attribute {name!r}")
