"""`podia.invert`: a photo in 3D."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from pydantic import BaseModel
from safetensors.torch import save_file

from podia import presets
from podia.errors import InputError
from podia.flows.planning import resolve
from podia.flows.recipe import Recipe
from podia.generators import load_generator, read_camera, require_in_view
from podia.models.cameras import angles_of
from podia.models.eg3d.generator import Generator
from podia.models.eg3d.inversion import Inverter
from podia.models.encoders import load_encoder
from podia.models.images import contact_sheet, from_bytes, stack_pictures
from podia.models.mesh import NoSurfaceError
from podia.models.mesh_files import save_mesh
from podia.models.paint import finished_mesh
from podia.models.radiance import Generator3D
from podia.models.training import train
from podia.models.video import cell, grid, write_video
from podia.models.views import Subject
from podia.places import Place, local_folder
from podia.storage import photos
from podia.storage.whole import written_whole
from podia.tasks.progress import log, progress

POOR_PSNR = 16.0


class Inversion(BaseModel):
    yaw: float
    pitch: float
    psnr: float  # of the source generator's reconstruction
    files: list[Path]


def invert(
    photo: Place,
    generator: Generator3D | Place,
    out: Place,
    *,
    source: Place | None = None,
    camera: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
) -> Inversion:
    """Finds an aligned photo's latent in the source generator, and shows that identity in the adapted one."""
    whole = photos.open_photo(Path(photo))
    given = read_camera(camera) if camera else None
    adapted = generator if isinstance(generator, Generator3D) else load_generator(generator, device=device)
    recipe, original = _origin(adapted, source, settings)
    folder, size = local_folder(out), original.config.resolution
    picture, network = photos.square(whole, size), resolve(recipe, ["perceptual"])["perceptual"]
    assert network
    target = from_bytes(stack_pictures([picture])).to(original.device)
    view = None if given is None else require_in_view(original, given)
    inverter = Inverter(recipe.invert, original, load_encoder(network.path, original.device), target, view)
    with progress("invert", recipe.invert.steps) as report:
        train(inverter, recipe.invert.steps, 0, progress=report)
    if (psnr := inverter.psnr()) < POOR_PSNR:
        log.warning("The source generator matches the photo poorly (%.0f dB). Crop it as its renders are.", psnr)
    ws, found = inverter.ws.detach(), inverter.camera.detach()
    with written_whole(folder) as partial:
        made = _save(partial, picture, Subject(original, ws), Subject(adapted, ws), found, recipe)
    files = [folder / path.name for path in made]
    yaw, pitch = angles_of(found)[0].tolist()
    return Inversion(yaw=round(yaw, 1) + 0.0, pitch=round(pitch, 1) + 0.0, psnr=round(psnr, 1), files=files)  # no -0.0


def _origin(adapted: Generator3D, source: Place | None, settings: Mapping[str, Any] | None) -> tuple[Recipe, Generator]:
    """The preset whose generators have this shape, and the one that `adapted` was tuned from."""
    if not isinstance(adapted, Generator):
        raise InputError("Only EG3D generators take a photo this way. For CG-NeRF, use `podia cgnerf sample --image`.")
    preset = "mini" if adapted.config == load_generator("mini", device="cpu").config else "full"
    recipe = presets.validate(Recipe, presets.read_settings(preset, overrides=settings))
    original = load_generator(source or recipe.models.source, device=str(adapted.device))
    # Training never changes the constant noise, so it tells which generator another came from.
    marks = [[x for name, x in network.named_buffers() if "noise_const" in name] for network in (adapted, original)]
    if not (isinstance(original, Generator) and len(marks[0]) == len(marks[1]) and all(map(torch.equal, *marks))):
        raise InputError(
            f"The generator was not adapted from {source or f'the source of {preset}'}. Give its --source."
        )
    return recipe, original


def _save(
    folder: Path, photo: Image, before: Subject, after: Subject, camera: torch.Tensor, recipe: Recipe
) -> list[Path]:
    names = ["sheet.png", "reconstruction.png", "adapted.png", "turntable.mp4", "camera.json", "latent.safetensors"]
    sheet, reconstruction, adapted, turntable, camera_file, latent = paths = [folder / name for name in names]
    rig, poses, tile = after.generator.config.rig, recipe.render.poses, max(128, photo.width)
    seen = [next(subject.pictures(camera)) for subject in (before, after)]
    sides = rig.cameras(poses.yaw * torch.tensor([-1.0, 1]))
    contact_sheet([[photo, *seen, *after.pictures(sides), *after.shapes(sides)]], tile).save(sheet)
    seen[0].save(reconstruction)
    seen[1].save(adapted)
    orbit = torch.stack(poses.orbit(recipe.export.frames), 1).tolist()
    write_video((grid([cell([before, after], *angles)], tile) for angles in orbit), turntable, len(orbit) / 3)
    camera_file.write_text(json.dumps(camera[0].tolist()), encoding="utf-8")
    save_file({"ws": after.ws.cpu().contiguous()}, latent)
    try:
        save_mesh(finished_mesh(after, recipe.export.mesh), folder / "adapted.glb", rig)
    except NoSurfaceError as error:
        log.warning("%s Set export.mesh.level within that range.", error)
        return paths
    return [*paths, folder / "adapted.glb"]
