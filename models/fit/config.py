"""The settings of the fast recipe. The defaults are those of `mini`."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from podia.config import Config, Probability
from podia.models.eg3d.finetune import Beta
from podia.models.eg3d.generator import Resolution
from podia.models.encoders import EncoderSize


class FitConfig(Config):
    kimg: Annotated[float, Field(gt=0, le=1e6)] = 3.0
    """Thousands of targets to show."""
    batch: PositiveInt = 4
    learning_rate: PositiveFloat = 0.01
    muon_rate: NonNegativeFloat = 0.007
    """Of the 3x3 kernels, which Muon trains. With 0, Adam does, which keeps more of the source."""
    betas: tuple[Beta, Beta] = (0.5, 0.99)
    ema_kimg: PositiveFloat = 0.1
    """The half-life of the average of weights that is the result."""
    freeze_styles: bool = False
    """Leave the mapping network and each layer's affine alone, once `style_spread` has had its effect."""

    components: Annotated[int, Field(ge=1, le=256)] = 16
    """Directions of the latent that predict a target's look. The rest stay its source's."""
    lopsided: NonNegativeInt = 0
    """How many of them are for what a mirror changes, such as light from one side."""
    style_spread: NonNegativeFloat = 2.5
    """How far styles are moved apart before the fit, if the targets differ more than those of one kind do."""
    turn_slack: Annotated[float, Field(ge=0, le=45)] = 4.0
    """How many degrees a target's camera may well be off. It is corrected during the fit."""
    shift_slack: Annotated[float, Field(ge=0, le=0.2)] = 0.01
    """The same for its place across the view, in world units."""

    pixel_weight: NonNegativeFloat = 1.0
    perceptual_weight: NonNegativeFloat = 0.0
    perceptual_size: EncoderSize = None
    """At which `models.perceptual` sees the images."""
    patch_weight: NonNegativeFloat = 1.0
    """Of the discriminator's verdict on pixels."""
    feature_weight: NonNegativeFloat = 0.0
    """Of its verdict on each of the perceptual network's maps but the first."""
    patch_focus: Probability = 0.5
    """The share of its attention that goes to small features, such as eyes."""
    patch_sizes: Annotated[tuple[Resolution, ...], Field(min_length=1, max_length=6)] = (64,)
    """It judges the images at each of these sizes."""
    patch_width: Annotated[int, Field(ge=2, le=512)] = 48
    patch_rate: PositiveFloat = 0.004

    solid_weight: NonNegativeFloat = 2.0
    """Against holes and floaters. It would also remove a wall behind the head."""
    opacity_weight: NonNegativeFloat = 0.02
    """Against matter of the background's colour."""
    smooth_weight: NonNegativeFloat = 0.0
    """Against a rough or foggy surface."""
    dome_weight: NonNegativeFloat = 0.0
    """Against a flat or hollow face, where the cameras are too unsure to rule that out."""
    symmetry_weight: NonNegativeFloat = 2.0
    """Against an eye on one side only."""
    seed: int = 0

    @property
    def steps(self) -> int:
        return math.ceil(self.kimg * 1000 / self.batch)

    @property
    def needs_encoder(self) -> bool:
        return bool(self.perceptual_weight or self.feature_weight)
