"""A training run's losses as a picture."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

POINTS = 200  # of a curve, each the mean of its steps


def draw_curves(history: Mapping[str, Sequence[float]], steps: int) -> Image.Image:
    """A panel for each loss. Lazy ones have fewer values, spread over the same steps."""
    figure = Figure(figsize=(max(4.0, 2.1 * len(history)), 2), dpi=100, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(history), squeeze=False)[0], sorted(history), strict=True):
        means = [part.mean() for part in np.array_split(np.asarray(history[name]), min(POINTS, len(history[name])))]
        axes.plot(np.linspace(0, steps, len(means) + 1)[1:], means, linewidth=1, marker="." if len(means) < 9 else "")
        axes.set_title(name, fontsize=9)
        axes.set_xlabel("step", fontsize=8)
        axes.tick_params(labelsize=7)
    (canvas := FigureCanvasAgg(figure)).draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
