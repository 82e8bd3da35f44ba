"""Using a trained CG-NeRF: sampling from a condition, and editing a sketch."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor

from podia import presets
from podia.errors import InputError
from podia.generators import load_generator, require_seeds
from podia.models.cgnerf import conditions
from podia.models.cgnerf.generator import CgNerf, mixed_styles
from podia.models.diffusion.prompts import PromptConfig
from podia.models.encoders import Clip, Encoder, load_encoder
from podia.models.files import save_network
from podia.models.images import contact_sheet, from_bytes, stack_pictures, to_pictures
from podia.models.views import Subject
from podia.places import Place, local_folder
from podia.presets.models import fetch_model
from podia.storage import photos
from podia.storage.whole import written_whole
from podia.tasks.progress import log, progress

IN_A_SHEET, MAX_VIEWS = 8, 64
MIXINGS = {"both": (True, True), "frequencies": (True, False), "phases": (False, True)}


@torch.no_grad()
def sample_cgnerf(
    model: Place,
    out: Place,
    *,
    text: str | None = None,
    image: Place | None = None,
    form: str = "color",
    seeds: Sequence[int] = range(4),
    hold: str | None = None,
    views: int = 5,
    yaw: float = 30.0,
    encoder: str | None = None,
    device: str | None = None,
) -> list[Path]:
    """Writes each seed's picture, sheets of views, variations and mixed layers, and a generator for the condition.

    `hold` is "shape" or "appearance": every seed then takes that code from the first.
    """
    if (text is None) == (image is None):
        raise InputError("Give one condition: either a text or an image.")
    if hold not in (None, "shape", "appearance"):
        raise InputError(f"What is held must be shape or appearance, not {hold!r}.")
    if not (1 <= views <= MAX_VIEWS and abs(yaw) <= 180):
        raise InputError(f"Ask for 1 to {MAX_VIEWS} views, within 180 degrees, not {views} within {yaw}.")
    kind = "text" if text is not None else form.lower()
    generator, network = _load(model, kind, seeds, encoder, device)
    picture = None if image is None else _read(generator, image, kind)
    generator.condition.copy_(
        _of_text(generator, network, str(text)) if picture is None else _of_picture(generator, network, picture)
    )
    folder, z = local_folder(out), generator.latents(seeds)
    held = _recombined(z[:1] if hold == "shape" else z, z[:1] if hold == "appearance" else z)
    few, front = z[:IN_A_SHEET], generator.config.rig.cameras()
    first, second = generator.styles(generator.latents([*seeds, (seeds[0] + 1) % 2**32][:2])).split(1)
    sheets = {
        "variations": [
            _pictures(generator, generator.styles(_recombined(shape, few)), front) for shape in few.split(1)
        ],
        "mixing": [_pictures(generator, mixed_styles(first, second, *which), front) for which in MIXINGS.values()],
    } | ({} if picture is None else {"condition": [to_pictures(picture)]})
    with written_whole(folder) as partial:
        paths = _write_seeds(generator, partial, seeds, held, views, yaw)
        paths += [_save(generator, rows, partial / f"{name}.png") for name, rows in sheets.items()]
        save_network(generator, partial / "generator")
    return [*(folder / path.name for path in paths), folder / "generator"]


@torch.no_grad()
def edit_cgnerf(
    model: Place,
    image: Place,
    paste: Place,
    region: Sequence[float],
    out: Place,
    *,
    seeds: Sequence[int] = range(4),
    encoder: str | None = None,
    device: str | None = None,
) -> list[Path]:
    """Pastes a region of one sketch into another. `region` is left, top, right and bottom, from 0 to 1."""
    if len(region) != 4 or not (0 <= region[0] < region[2] <= 1 and 0 <= region[1] < region[3] <= 1):
        raise InputError("The region must be left, top, right and bottom, from 0 to 1, such as 0.2,0.3,0.8,0.5.")
    generator, network = _load(model, "sketch", seeds, encoder, device)
    base, donor = (_read(generator, file, "sketch") for file in (image, paste))
    folder, z, rows = local_folder(out), generator.latents(seeds), []
    for drawing in (base, donor, edited := conditions.paste(base, donor, region)):
        generator.condition.copy_(_of_picture(generator, network, drawing))
        rows.append(
            to_pictures(drawing)
            + _pictures(generator, generator.styles(z[:IN_A_SHEET]), generator.config.rig.cameras())
        )
    with written_whole(folder) as partial:
        paths = _write_seeds(generator, partial, seeds, z, 5, 30)
        paths.append(_save(generator, rows, partial / "edit.png"))
        paths.append(_save(generator, [to_pictures(edited)], partial / "condition.png"))
        save_network(generator, partial / "generator")
    return [*(folder / path.name for path in paths), folder / "generator"]


def _load(
    model: Place, kind: str, seeds: Sequence[int], encoder: str | None, device: str | None
) -> tuple[CgNerf, Encoder]:
    require_seeds(seeds)
    if not seeds:
        raise InputError("Give at least one seed.")
    generator = load_generator(presets.CGNERF / "mini" if model == "mini" else model, device=device)
    if not isinstance(generator, CgNerf):
        raise InputError(f"{model} is an EG3D generator, not a CG-NeRF. Use `podia render` for it.")
    wanted = generator.config.conditioning
    if kind not in wanted.kinds:
        raise InputError(f"This model was not trained on the condition {kind!r}. It knows: {', '.join(wanted.kinds)}.")
    location = encoder or wanted.encoder
    if not encoder and "://" in location and not location.startswith("hf://"):  # a file must not choose whom we call
        raise InputError(f"The model names {location!r} as its encoder. To fetch that, give it as --encoder.")
    try:
        found = fetch_model("encoder", location, {})
    except InputError as error:
        raise InputError(f"{error} Say where the model's encoder is with --encoder.") from error
    if found.digest != wanted.digest and not encoder:
        raise InputError(f"{location} has changed since the model was trained. Name the right one with --encoder.")
    network = load_encoder(found.path, generator.device)
    reads_it = kind != "text" or isinstance(network, Clip)
    if not reads_it or network.embed(torch.zeros(1, 3, 8, 8)).shape[1] != wanted.size:
        raise InputError(f"{location} is not the encoder that the model was trained with.")
    return generator, network


def _read(generator: CgNerf, file: Place, kind: str) -> Tensor:
    """The picture [1, 3, R, R] in the form `kind`. A drawing, in dark or in light lines, is a sketch as it stands."""
    photo = photos.square(photos.open_photo(Path(file)), generator.config.resolution)
    image = from_bytes(stack_pictures([photo])).to(generator.device)
    for drawing in (image, -image) if kind == "sketch" else ():
        if conditions.is_drawing(drawing):
            log.info("%s is a drawing, so it is used as it is.", file)
            return conditions.grey(drawing)
    return conditions.FORMS[kind](image)


def _of_picture(generator: CgNerf, network: Encoder, picture: Tensor) -> Tensor:
    seen = network.embed(picture)
    return (
        conditions.both_ways(seen, network.embed(picture.flip(3))) if generator.config.conditioning.symmetric else seen
    )


def _of_text(generator: CgNerf, network: Encoder, text: str) -> Tensor:
    assert isinstance(network, Clip)
    is_minis = generator.config.conditioning.encoder == "mini"  # that CLIP has heard only a few words
    known = presets.read_settings("mini")["prompts"]["vocabulary"] if is_minis else ()
    (text,) = PromptConfig(template="{}", vocabulary=known).texts(text)
    log.info("Text: %s", text)
    return network.embed_texts([text])


def _recombined(shapes: Tensor, appearances: Tensor) -> Tensor:
    """The shape codes of some latents with the appearance codes of others."""
    return torch.cat(torch.broadcast_tensors(shapes.chunk(2, 1)[0], appearances.chunk(2, 1)[1]), 1)


def _pictures(generator: CgNerf, ws: Tensor, cameras: Tensor) -> list[Image]:
    return [picture for one in ws.split(1) for picture in Subject(generator, one).pictures(cameras)]


def _write_seeds(
    generator: CgNerf, folder: Path, seeds: Sequence[int], z: Tensor, views: int, yaw: float
) -> list[Path]:
    rig, paths = generator.config.rig, [folder / f"seed{seed:04d}.png" for seed in seeds]
    with progress("sample", len(paths)) as report:
        for done, path in enumerate(paths):
            report(done)
            _pictures(generator, generator.styles(z[done : done + 1]), rig.cameras())[0].save(path)
    sweep = rig.cameras(torch.linspace(-yaw, yaw, views) if views > 1 else yaw)
    rows = [_pictures(generator, generator.styles(one), sweep) for one in z[:IN_A_SHEET].split(1)]
    return [*paths, _save(generator, rows, folder / "views.png")]


def _save(generator: CgNerf, rows: Iterable[Sequence[Image]], path: Path) -> Path:
    contact_sheet(list(rows), generator.config.resolution).save(path)
    return path
