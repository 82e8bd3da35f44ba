"""Figures as plain words: what went wrong with an adaptation, and what to try."""

from collections.abc import Iterator, Mapping
from typing import Any

LEAST_DIVERSITY = 0.05  # of the source's
LEAST_RELATIVE_DIVERSITY = 0.25
LEAST_DETAIL = 0.45
LEAST_SHARE = 0.5  # of an equal share
MOST_FLATNESS = 0.8
MOST_YAW_ERROR = 0.8  # of the error that always facing front would make
LEAST_TEXT_GAIN = 0.01
LEAST_YAW_SPREAD = 4.0  # degrees
FIRMER_POSE = "the default method with a higher synthesize.sampling.eta"  # the others ignore it


def problems(figures: Mapping[str, Any], frontal_error: float) -> Iterator[str]:
    """A figure that was not measured raises none."""
    known = {name: value for name, value in figures.items() if value is not None}
    yield from _of_variety(known)
    yield from _of_shape(known, frontal_error)
    if known.get("detail", 1) < LEAST_DETAIL:
        yield (
            f"Small features such as eyes are missing or out of place (detail {known['detail']:.2f}). "
            "Try a higher finetune.kimg."
        )
    if "text_match" in known and known["text_match"] < known["source_text_match"] + LEAST_TEXT_GAIN:
        yield "The images match the text no better than the source's do. Try other words, or training for longer."


def narrow_poses(yaw_spread: float) -> str | None:
    if yaw_spread >= LEAST_YAW_SPREAD:
        return None
    return (
        f"The pictures hardly vary in pose (their yaw spreads by {yaw_spread:.1f} degrees), so the shape and the side "
        "views are guesses. Try adding pictures of heads that are turned."
    )


def _of_variety(figures: Mapping[str, Any]) -> Iterator[str]:
    share, least, whose = figures["diversity"] / max(figures["source_diversity"], 1e-9), LEAST_DIVERSITY, "source's"
    if "relative_diversity" in figures:
        share, least, whose = figures["relative_diversity"], LEAST_RELATIVE_DIVERSITY, "targets"
    if share < least:
        yield (
            f"The generator has collapsed: its seeds differ {share:.0%} as much as the {whose}. "
            "Try a lower learning rate or, if the method makes targets, more of them or a few --subclass texts."
        )
    shares = figures.get("subclass_shares", {})
    for text, share in shares.items():
        if share < LEAST_SHARE / len(shares):
            yield f"Only {share:.0%} of the images are {text!r}. Try --fast, or a higher finetune.kimg."


def _of_shape(figures: Mapping[str, Any], frontal_error: float) -> Iterator[str]:
    if narrow := narrow_poses(figures.get("targets_yaw_spread_deg", LEAST_YAW_SPREAD)):
        yield narrow
    if figures["flatness"] > MOST_FLATNESS:
        yield (
            f"The shape is nearly flat or empty (flatness {figures['flatness']:.2f}). "
            f"Try {FIRMER_POSE}, and check in its preview that the targets turn with their sources. "
            "For a dataset, add heads that are turned, or raise finetune.dome_weight."
        )
    if figures.get("yaw_error_deg", 0) > MOST_YAW_ERROR * frontal_error > 0:
        yield (
            f"The pose is lost: faces are {figures['yaw_error_deg']:.0f} degrees off their cameras, and always facing "
            f"front would be {frontal_error:.0f} off. Try {FIRMER_POSE}, or a subject with a front."
        )
    if figures.get("holes", 0) >= 0.5:
        yield (
            f"The meshes have holes ({figures['holes']:.1f} each). "
            "Try --fast, and with it a higher finetune.solid_weight."
        )
