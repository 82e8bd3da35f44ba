"""Between the models' images, [N, 3, H, W] in [-1, 1], and pictures of bytes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from podia.errors import DivergedError
from podia.models.devices import download

BLANK_RANGE = 8 / 255  # four grey levels


def to_bytes(images: Tensor) -> Tensor:
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8)


def from_bytes(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def to_pictures(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in to_bytes(images).permute(0, 2, 3, 1).cpu().numpy()]


def stack_pictures(pictures: Iterable[Image.Image]) -> Tensor:
    """Bytes [N, 3, H, W] of RGB pictures."""
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures])).permute(0, 3, 1, 2)


def resize(images: Tensor, size: int, antialias: bool = True) -> Tensor:
    if images.shape[-1] == size:
        return images
    return interpolate(images, (size, size), mode="bilinear", antialias=antialias and size < images.shape[-1])


def usable_pictures(images: Tensor, maker: str) -> Iterator[Image.Image]:
    """The pictures, if all are finite and none is of one colour. Only whoever reads them waits for the GPU."""
    shown = images.clamp(-1, 1)
    contrast = (shown.amax((2, 3)) - shown.amin((2, 3))).amax(1)
    verdict = download(torch.stack([images.isfinite().all(), contrast.min() >= BLANK_RANGE]))
    pixels = download(to_bytes(images).permute(0, 2, 3, 1).contiguous())

    def read() -> Iterator[Image.Image]:
        finite, varied = verdict()
        if not (finite and varied):
            raise DivergedError(
                f"{maker} produced {'a blank image' if finite else 'an image with NaN or infinite values'}."
            )
        yield from map(Image.fromarray, pixels().numpy())

    return read()


def contact_sheet(rows: Sequence[Sequence[Image.Image]], tile: int) -> Image.Image:
    """Rows of pictures on white, each resized to `tile` pixels."""
    sheet = Image.new("RGB", (tile * max(map(len, rows)), tile * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            sheet.paste(picture.convert("RGB").resize((tile, tile), Image.Resampling.BICUBIC), (x * tile, y * tile))
    return sheet
