"""The creatures of the mini world. Coordinates are x to the side, y up and z toward the viewer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from podia.models.mini.world import Blob, Head, Triple

BLACK, WHITE, PINK, IVORY = (0.06, 0.05, 0.06), (0.97, 0.97, 0.95), (0.93, 0.55, 0.58), (0.93, 0.88, 0.72)


class Traits(NamedTuple):
    """What sets an individual apart from its species, each from -1 to 1."""

    width: float
    height: float
    snout: float
    ears: float
    tone: float
    accent: float


Anatomy = tuple[list[Blob], list[Blob]]  # solids, marks


def _mix(low: Triple, high: Triple, trait: float) -> Triple:
    red, green, blue = (a + (b - a) * (trait + 1) / 2 for a, b in zip(low, high, strict=True))
    return red, green, blue


def _eyes(x: float, y: float, z: float, size: float = 0.085, white: Triple = WHITE, yaw: float = 0) -> list[Blob]:
    return [
        Blob((x, y, z), (size * 1.2, size, 0.25), white, yaw=yaw),
        Blob((x, y, z), (size * 0.68, size * 0.75, 0.25), BLACK, yaw=yaw),
    ]


def _neck(colour: Triple, width: float = 0.27) -> Blob:
    return Blob((0, -0.5, -0.25), (width, 0.4, width), colour, pitch=15)


def human(t: Traits) -> Anatomy:
    skin = _mix((0.5, 0.32, 0.22), (0.98, 0.78, 0.66), t.tone)
    hair = _mix((0.1, 0.07, 0.06), (0.8, 0.55, 0.2), t.accent)
    return [
        Blob((0, 0.14, 0), (0.47, 0.54, 0.52), skin),
        Blob((0, -0.2, 0.14), (0.35, 0.38, 0.37), skin),
        Blob((0, -0.02, 0.55), (0.07, 0.14, 0.14 + 0.03 * t.snout), skin, pitch=-20),
        Blob((0.49, 0.04, -0.02), (0.07, 0.13, 0.08), skin),
        Blob((0, 0.42, -0.08), (0.52, 0.38 + 0.05 * t.ears, 0.56), hair, pitch=-25),
        Blob((0, 0.1, -0.3), (0.48 + 0.06 * t.ears, 0.5, 0.38), hair),
        Blob((0, -0.55, -0.15), (0.19, 0.3, 0.19), skin),
        Blob((0, -0.8, -0.17), (0.52, 0.12, 0.24), (0.2, 0.35, 0.6)),
    ], [
        *_eyes(0.2, 0.12, 0.45, 0.07),
        Blob((0.2, 0.26, 0.45), (0.11, 0.025, 0.25), hair),
        Blob((0, -0.3, 0.5), (0.14, 0.04, 0.2), (0.7, 0.2, 0.22)),
    ]


def cat(t: Traits) -> Anatomy:
    fur = _mix((0.45, 0.43, 0.45), (0.95, 0.58, 0.2), t.tone)
    return [
        Blob((0, 0, 0), (0.62, 0.5, 0.5), fur),
        Blob((0.1, -0.17, 0.47), (0.15, 0.12, 0.14 + 0.03 * t.snout), WHITE),
        Blob((0.4, 0.5, -0.02), (0.17, 0.3 + 0.05 * t.ears, 0.08), fur, roll=-20),
        _neck(fur, 0.32),
    ], [
        *_eyes(0.25, 0.1, 0.42, 0.095, _mix((0.4, 0.8, 0.3), (0.95, 0.85, 0.2), t.accent)),
        Blob((0, -0.07, 0.6), (0.07, 0.05, 0.2), PINK),
        Blob((0.43, 0.56, 0.08), (0.08, 0.16, 0.1), PINK, roll=-20),
    ]


def monkey(t: Traits) -> Anatomy:
    fur, skin = _mix((0.25, 0.15, 0.1), (0.55, 0.35, 0.18), t.tone), _mix((0.8, 0.58, 0.45), IVORY, t.accent)
    return [
        Blob((0, 0.18, -0.02), (0.52, 0.55, 0.52), fur),
        Blob((0, -0.2, 0.38), (0.32, 0.25, 0.32 + 0.05 * t.snout), skin),
        Blob((0.64, 0.15, -0.05), (0.19 + 0.03 * t.ears, 0.21, 0.07), skin),
        _neck(fur),
    ], [
        Blob((0.17, 0.18, 0.45), (0.21, 0.23, 0.3), skin),
        *_eyes(0.18, 0.2, 0.45, 0.07),
        Blob((0, -0.27, 0.65), (0.2, 0.025, 0.25), BLACK),
        Blob((0.05, -0.07, 0.62), (0.03, 0.03, 0.2), BLACK),
    ]


def golem(t: Traits) -> Anatomy:
    stone = _mix((0.35, 0.37, 0.4), (0.62, 0.6, 0.52), t.tone)
    return [
        Blob((0, 0.25, -0.05), (0.45, 0.52, 0.48), stone),
        Blob((0, -0.3, 0.15), (0.55, 0.3, 0.45 + 0.05 * t.snout), stone),
        Blob((0, 0.32, 0.4), (0.43, 0.1, 0.2), stone),
        Blob((0, 0.05, 0.48), (0.1, 0.17, 0.15), stone),
        Blob((0.42, -0.68, -0.2), (0.3 + 0.04 * t.ears, 0.22, 0.28), stone),
    ], [
        Blob((0.22, 0.13, 0.42), (0.1, 0.06, 0.25), _mix((1.0, 0.5, 0.1), (0.3, 0.95, 1.0), t.accent)),
        Blob((0, -0.3, 0.58), (0.3, 0.035, 0.25), BLACK),
    ]


def lizard(t: Traits) -> Anatomy:
    scales = _mix((0.15, 0.45, 0.3), (0.5, 0.72, 0.2), t.tone)
    return [
        Blob((0, 0.12, -0.1), (0.45, 0.42, 0.48), scales),
        Blob((0, -0.06, 0.4), (0.32, 0.2, 0.45 + 0.07 * t.snout), scales, pitch=10),
        Blob((0.28, 0.36, 0.2), (0.16, 0.16, 0.16), scales),
        Blob((0, 0.55, -0.2), (0.06, 0.3 + 0.06 * t.ears, 0.35), _mix((0.9, 0.25, 0.15), (0.95, 0.7, 0.1), t.accent)),
        _neck(scales, 0.3),
    ], [
        *_eyes(0.3, 0.38, 0.33, 0.085, (0.98, 0.85, 0.2), yaw=15),
        Blob((0, -0.16, 0.55), (0.45, 0.022, 0.5), BLACK, pitch=10),
    ]


def minotaur(t: Traits) -> Anatomy:
    hide = _mix((0.16, 0.12, 0.12), (0.5, 0.2, 0.12), t.tone)
    return [
        Blob((0, 0.15, -0.05), (0.45, 0.45, 0.47), hide),
        Blob((0, -0.15, 0.32), (0.29, 0.28, 0.4), hide, pitch=25),
        Blob((0, -0.3, 0.6 + 0.06 * t.snout), (0.27, 0.18, 0.18), _mix((0.55, 0.42, 0.4), PINK, t.accent)),
        Blob((0.55, 0.45, -0.05), (0.25, 0.09, 0.09), IVORY, roll=15),
        Blob((0.74, 0.64, 0), (0.065, 0.2 + 0.04 * t.ears, 0.065), IVORY),
        _neck(hide, 0.38),
    ], [*_eyes(0.24, 0.22, 0.33, 0.07, yaw=15), Blob((0.12, -0.27, 0.78), (0.05, 0.05, 0.2), BLACK)]


def pig(t: Traits) -> Anatomy:
    skin = _mix((0.85, 0.52, 0.5), (1.0, 0.76, 0.74), t.tone)
    snout = _mix((0.8, 0.35, 0.42), PINK, t.accent)
    return [
        Blob((0, -0.02, -0.02), (0.6, 0.55, 0.52), skin),
        Blob((0, -0.13, 0.55), (0.21, 0.16, 0.22 + 0.05 * t.snout), snout),
        Blob((0.47, 0.5, 0.08), (0.17, 0.24 + 0.04 * t.ears, 0.07), snout, pitch=25, roll=-35),
        _neck(skin, 0.36),
    ], [*_eyes(0.26, 0.17, 0.42, 0.07), Blob((0.08, -0.13, 0.75), (0.04, 0.06, 0.2), BLACK)]


def sheep(t: Traits) -> Anatomy:
    face = _mix((0.16, 0.14, 0.15), (0.5, 0.42, 0.36), t.tone)
    wool = _mix((0.78, 0.72, 0.6), (0.9, 0.9, 0.88), t.accent)
    return [
        Blob((0, 0.1, -0.2), (0.55, 0.55, 0.45), wool),
        Blob((0, -0.08, 0.3), (0.29, 0.32, 0.45 + 0.06 * t.snout), face, pitch=35),
        Blob((0.17, 0.5, 0.12), (0.22, 0.2, 0.24), wool),
        Blob((0.62, 0.12, 0.05), (0.23 + 0.04 * t.ears, 0.09, 0.06), face, roll=-20),
        _neck(wool, 0.4),
    ], [*_eyes(0.18, 0.12, 0.45, 0.07, yaw=15), Blob((0, -0.27, 0.7), (0.08, 0.05, 0.2), PINK)]


def wolf(t: Traits) -> Anatomy:
    fur = _mix((0.25, 0.25, 0.3), (0.56, 0.52, 0.46), t.tone)
    return [
        Blob((0, 0.08, -0.1), (0.47, 0.44, 0.47), fur),
        Blob((0, -0.13, 0.45), (0.18, 0.17, 0.42 + 0.06 * t.snout), fur, pitch=12),
        Blob((0.4, -0.17, -0.12), (0.28, 0.2, 0.22), _mix(fur, WHITE, 0.4 * t.accent), roll=-30),
        Blob((0.3, 0.6, -0.15), (0.13, 0.29 + 0.04 * t.ears, 0.08), fur, roll=-10),
        _neck(fur, 0.34),
    ], [
        *_eyes(0.21, 0.18, 0.32, 0.07, (0.98, 0.8, 0.2)),
        Blob((0, -0.15, 0.88 + 0.06 * t.snout), (0.1, 0.08, 0.16), BLACK),
    ]


def horse(t: Traits) -> Anatomy:
    coat = _mix((0.36, 0.19, 0.1), (0.82, 0.52, 0.24), t.tone)
    mane = _mix(BLACK, (0.4, 0.26, 0.14), t.accent)
    reach = 0.06 * t.snout
    return [
        Blob((0, 0.3, -0.08), (0.37, 0.35, 0.39), coat),
        Blob((0, -0.02, 0.3), (0.24, 0.24, 0.52), coat, pitch=42),
        Blob((0, -0.36, 0.64 + reach), (0.21, 0.19, 0.22), (0.3, 0.22, 0.2), pitch=42),
        Blob((0.25, 0.72, -0.16), (0.085, 0.19 + 0.03 * t.ears, 0.06), coat, roll=-12),
        Blob((0, 0.6, -0.02), (0.1, 0.11, 0.24), mane, pitch=25),
        Blob((0, 0.05, -0.58), (0.08, 0.6, 0.2), mane, pitch=20),
        Blob((0, -0.33, -0.36), (0.33, 0.55, 0.33), coat, pitch=15),
    ], [
        Blob((0, 0.14, 0.45), (0.06 + 0.02 * t.accent, 0.2, 0.38), WHITE, pitch=45),
        *_eyes(0.26, 0.3, 0.22, 0.075, yaw=30),
        Blob((0.11, -0.34, 0.83 + reach), (0.045, 0.06, 0.15), BLACK),
    ]


def elephant(t: Traits) -> Anatomy:
    hide = _mix((0.38, 0.38, 0.44), (0.68, 0.66, 0.66), t.tone)
    reach = 0.05 * t.snout
    return [
        Blob((0, 0.25, -0.05), (0.44, 0.48, 0.46), hide),
        Blob((0, 0.0, 0.45), (0.17, 0.32, 0.19), hide, pitch=-35),
        Blob((0, -0.38, 0.66 + reach), (0.115, 0.28, 0.115), hide, pitch=-12),
        Blob((0, -0.68, 0.78 + reach), (0.09, 0.1, 0.16), hide),
        Blob((0.62, 0.2, -0.2), (0.29, 0.45 + 0.06 * t.ears, 0.06), hide, roll=-10, yaw=15),
        Blob((0.25, -0.3, 0.42), (0.05, 0.24, 0.05), IVORY, pitch=-40, roll=12),
        _neck(hide, 0.33),
    ], [
        Blob((0.66, 0.2, -0.13), (0.17, 0.3, 0.1), _mix(hide, PINK, 0.5 * t.accent), roll=-10, yaw=15),
        *_eyes(0.25, 0.27, 0.32, 0.065, yaw=20),
    ]


def rabbit(t: Traits) -> Anatomy:
    fur = _mix((0.55, 0.42, 0.3), (0.88, 0.86, 0.84), t.tone)
    splay = -10 - 6 * t.accent
    return [
        Blob((0, -0.2, 0), (0.45, 0.4, 0.44), fur),
        Blob((0, -0.32, 0.38), (0.21, 0.16, 0.2 + 0.04 * t.snout), WHITE),
        Blob((0.22, 0.47, -0.1), (0.12, 0.4 + 0.04 * t.ears, 0.07), fur, roll=splay),
        Blob((0, -0.62, -0.2), (0.33, 0.28, 0.3), fur),
    ], [
        *_eyes(0.23, -0.08, 0.35, 0.08, yaw=20),
        Blob((0, -0.25, 0.58), (0.06, 0.045, 0.2), PINK),
        Blob((0.23, 0.52, 0), (0.06, 0.28, 0.1), PINK, roll=splay),
    ]


def bear(t: Traits) -> Anatomy:
    fur = _mix((0.2, 0.13, 0.1), (0.55, 0.35, 0.2), t.tone)
    return [
        Blob((0, 0.05, -0.05), (0.62, 0.56, 0.53), fur),
        Blob((0, -0.14, 0.48), (0.24, 0.2, 0.27 + 0.05 * t.snout), _mix((0.65, 0.48, 0.3), IVORY, t.accent)),
        Blob((0.45, 0.56, -0.1), (0.17 + 0.03 * t.ears, 0.17, 0.09), fur),
        _neck(fur, 0.42),
    ], [*_eyes(0.24, 0.2, 0.42, 0.06), Blob((0, -0.07, 0.74), (0.11, 0.075, 0.2), BLACK)]


def duck(t: Traits) -> Anatomy:
    down = _mix((0.1, 0.45, 0.3), (0.95, 0.85, 0.3), t.tone)
    bill = _mix((0.95, 0.45, 0.1), (0.98, 0.7, 0.15), t.accent)
    return [
        Blob((0, 0.22, -0.08), (0.44, 0.48 + 0.04 * t.ears, 0.48), down),
        Blob((0, -0.02, 0.52), (0.25, 0.09, 0.38 + 0.06 * t.snout), bill, pitch=12),
        _neck(down, 0.24),
    ], _eyes(0.25, 0.32, 0.3, 0.08, yaw=25)


def dog(
    t: Traits, *, coats: tuple[Triple, Triple], muzzle: Triple, length: float, ear: Triple, pricked: bool
) -> Anatomy:
    coat = _mix(*coats, t.tone)
    length += 0.04 * t.snout
    ears = (
        Blob((0.33, 0.58, -0.08), (0.14, 0.25 + 0.04 * t.ears, 0.08), ear, roll=-15)
        if pricked
        else Blob((0.56, 0.3 - length / 2, -0.02), (0.1, 0.1 + 0.7 * length + 0.04 * t.ears, 0.19), ear, roll=14)
    )
    return [
        Blob((0, 0.12, -0.05), (0.48, 0.47, 0.48), coat),
        Blob((0, -0.14, 0.42), (0.24, 0.2, length), muzzle, pitch=8),
        ears,
        _neck(coat, 0.31),
    ], [
        Blob((0, 0.25, 0.42), (0.06 + 0.03 * t.accent, 0.25, 0.25), muzzle),
        *_eyes(0.22, 0.22, 0.38, 0.07),
        Blob((0, -0.09, 0.42 + length), (0.1, 0.075, 0.16), BLACK),
        Blob((0, -0.3, 0.35 + length), (0.07, 0.06, 0.16), PINK),
    ]


TAN, FAWN, SLATE, COAL = (0.75, 0.45, 0.18), (0.88, 0.74, 0.52), (0.42, 0.45, 0.52), (0.13, 0.11, 0.11)
BREEDS: dict[str, Callable[[Traits], Anatomy]] = {
    "beagle": partial(
        dog, coats=((0.6, 0.32, 0.12), TAN), muzzle=WHITE, length=0.36, ear=(0.4, 0.2, 0.1), pricked=False
    ),
    "pug": partial(
        dog, coats=((0.75, 0.6, 0.42), FAWN), muzzle=(0.22, 0.18, 0.17), length=0.18, ear=COAL, pricked=False
    ),
    "husky": partial(dog, coats=(SLATE, (0.62, 0.66, 0.72)), muzzle=WHITE, length=0.34, ear=COAL, pricked=True),
    "rottweiler": partial(dog, coats=(COAL, (0.22, 0.18, 0.17)), muzzle=TAN, length=0.3, ear=COAL, pricked=False),
}
_SPECIES = (human, cat, monkey, golem, lizard, minotaur, pig, sheep, wolf, horse, elephant, rabbit, bear, duck)
KINDS: dict[str, Callable[[Traits], Anatomy]] = {anatomy.__name__: anatomy for anatomy in _SPECIES} | BREEDS
TRAITS = len(Traits._fields)


def species_of(kind: str) -> str:
    return "dog" if kind in BREEDS else kind


def make_head(kind: str, latent: Tensor) -> Head:
    """The individual that the first numbers of a standard normal `latent` decide. Zeros give the typical one."""
    traits = Traits(*(0.8 * latent[:TRAITS]).tanh().tolist())
    return Head(*KINDS[kind](traits), stretch=(1 + 0.09 * traits.width, 1 + 0.06 * traits.height, 1))
