"""Figures as plain words: what went wrong with an adaptation, and what to try."""

from collections.abc import Iterator, Mapping

LEAST_DIVERSITY = 0.05  # of the source's
MOST_FLATNESS = 0.8
MOST_YAW_ERROR = 0.8  # of the error that always facing front would make
LEAST_TEXT_GAIN = 0.01
FIRMER_POSE = "the default method with a higher synthesize.sampling.eta"  # the others ignore it


def problems(figures: Mapping[str, float | None], frontal_error: float) -> Iterator[str]:
    def figure(name: str) -> float:
        return figures[name] or 0.0

    if (share := figure("diversity") / max(figure("source_diversity"), 1e-9)) < LEAST_DIVERSITY:
        yield (
            f"The generator has collapsed: its seeds differ {share:.0%} as much as the source's. "
            "Try a lower learning rate or, if the method makes targets, more of them or a few --subclass texts."
        )
    if figure("flatness") > MOST_FLATNESS:
        yield (
            f"The shape is nearly flat or empty (flatness {figure('flatness'):.2f}). "
            f"Try {FIRMER_POSE}, and check in its preview that the targets turn with their sources."
        )
    if figure("yaw_error_deg") > MOST_YAW_ERROR * frontal_error > 0:
        yield (
            f"The pose is lost: faces are {figure('yaw_error_deg'):.0f} degrees off their cameras, and always facing "
            f"front would be {frontal_error:.0f} off. Try {FIRMER_POSE}, or a subject with a front."
        )
    if figure("text_match") < figure("source_text_match") + LEAST_TEXT_GAIN:
        yield "The images match the text no better than the source's do. Try other words, or training for longer."
