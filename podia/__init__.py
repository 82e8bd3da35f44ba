"""Turn a text prompt into a 3D generator, with images, videos and meshes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from podia.errors import DivergedError, InputError, PodiaError

if TYPE_CHECKING:
    from podia.api import Adaptation, adapt, benchmark, load_generator, mesh, render

__all__ = [
    "Adaptation",
    "DivergedError",
    "InputError",
    "PodiaError",
    "adapt",
    "benchmark",
    "load_generator",
    "mesh",
    "render",
]


def __getattr__(name: str) -> Any:
    """Imports torch on first use, so that `podia --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'podia' has no attribute {name!r}")
    return getattr(import_module("podia.api"), name)
