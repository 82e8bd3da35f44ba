"""Trains mini's CLIP, which knows heads in colour, in grey, as sketches and at low resolution."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPTokenizer

from podia.models.cgnerf.conditions import grey, low_resolution, sketch
from podia.models.diffusion.folders import save_half
from podia.models.mini.photos import CAPTIONS, KIND_NAMES
from podia.models.mini.species import species_of
from podia.models.mini.tokenizer import text_config, write_tokenizer
from podia.models.mini.workshop import Workshop
from podia.models.mini.world import RESOLUTION

BATCH = 36


def build_clip(shop: Workshop) -> None:
    photos, folder = shop.photos(), shop.out / "clip"
    write_tokenizer(folder)
    tokens = CLIPTokenizer.from_pretrained(folder)(CAPTIONS, padding="max_length", return_tensors="pt").input_ids
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    vision |= {"image_size": RESOLUTION, "patch_size": 8}
    clip = CLIPModel(CLIPConfig(text_config=text_config().to_dict(), vision_config=vision, projection_dim=64))
    fits = torch.tensor([[text.split()[0] in (kind, species_of(kind)) for text in CAPTIONS] for kind in KIND_NAMES])
    caption_shares = normalize(fits.float(), p=1)

    def loss() -> Tensor:
        rows = photos.draw(BATCH)
        images = photos.images(rows)
        degraded = [view(part) for view, part in zip((grey, sketch, low_resolution), images.chunk(3), strict=True)]
        output = clip(input_ids=tokens, pixel_values=torch.cat([images, *degraded]))
        to_text = cross_entropy(output.logits_per_image, caption_shares[photos.kinds[rows]].repeat(2, 1))
        # Matching each picture to its degraded copy teaches pose and individual, which no caption names.
        originals, copies = output.image_embeds.chunk(2)
        return to_text + cross_entropy(20 * copies @ originals.T, torch.arange(BATCH))

    shop.fit(clip, loss, steps=2000, learning_rate=2e-3)
    size = {"size": {"shortest_edge": RESOLUTION}, "crop_size": {"height": RESOLUTION, "width": RESOLUTION}}
    CLIPImageProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3, **size).save_pretrained(folder)
    save_half(clip, folder)
