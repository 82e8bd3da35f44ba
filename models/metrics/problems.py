"""Figures as plain words: what went wrong with an adaptation, and what to try."""

from collections.abc import Iterator, Mapping

LEAST_DIVERSITY = 0.05  # of the source's
MOST_FLATNESS = 0.8
MOST_YAW_ERROR = 0.8  # of the error that always facing front would make
LEAST_TEXT_GAIN = 0.01


def problems(figures: Mapping[str, float | None], frontal_error: float) -> Iterator[str]:
    def figure(name: str) -> float:
        return figures[name] or 0.0

    if (share := figure("diversity") / max(figure("source_diversity"), 1e-9)) < LEAST_DIVERSITY:
        yield (
            f"The generator has collapsed: its seeds differ {share:.0%} as much as the source's. "
            "Try more targets, a few --subclass texts, or a lower learning rate."
        )
    if figure("flatness") > MOST_FLATNESS:
        yield (
            f"The shape is nearly flat or empty (flatness {figure('flatness'):.2f}). "
            "Check that the targets in the preview turn with their sources, and try a higher synthesize.sampling.eta."
        )
    if figure("yaw_error_deg") > MOST_YAW_ERROR * frontal_error > 0:
        yield (
            f"The pose is lost: faces are {figure('yaw_error_deg'):.0f} degrees off their cameras, and always facing "
            f"front would be {frontal_error:.0f} off. Try a higher synthesize.sampling.eta, or a subject with a front."
        )
    if figure("text_match") < figure("source_text_match") + LEAST_TEXT_GAIN:
        yield "The images match the text no better than the source's do. Look at the preview, and try training longer."
