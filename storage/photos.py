"""Photos as cameras and editors save them, as upright 8-bit sRGB."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from podia.errors import InputError
from podia.storage.tables import read_file

MAX_BYTES = 2**28
MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")  # none of which starts another program
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic")


def open_photo(path: Path) -> Image.Image:
    return read_photo(read_file(path, MAX_BYTES), path)


def read_photo(data: bytes, name: object) -> Image.Image:
    """What is transparent becomes white."""
    try:
        photo = Image.open(io.BytesIO(data), formats=FORMATS)
        if photo.width * photo.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return _in_srgb(ImageOps.exif_transpose(photo))
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not a picture in one of these formats: {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError, ImageCms.PyCMSError) as error:
        raise InputError(f"{name} is cut off or damaged: {error}.") from error


def square(photo: Image.Image, size: int) -> Image.Image:
    """The middle of the photo, at `size` pixels."""
    return ImageOps.fit(photo, (size, size), Image.Resampling.LANCZOS)


def _in_srgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith("I") or photo.mode == "F":  # Pillow would clip these at 255
        levels = np.asarray(photo) * 255.0 / (1 if photo.mode == "F" else 2**16 - 1)
        photo = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if (profile := photo.info.get("icc_profile")) and photo.mode in ("RGB", "RGBA", "CMYK"):
        mode = "RGBA" if photo.mode == "RGBA" else "RGB"
        srgb = ImageCms.createProfile("sRGB")
        photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, outputMode=mode) or photo
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    (plain := photo.convert("RGB")).info.clear()
    return plain
