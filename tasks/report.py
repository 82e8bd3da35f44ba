"""One page about an adaptation, which opens offline."""

import io
from typing import Any

import trimesh
from trimesh.viewer.notebook import scene_to_html

from podia.storage.manifest import Figures
from podia.tasks.job import Job
from podia.tasks.pages import inline, write_page
from podia.tasks.references import PREVIEW, Output
from podia.tasks.stage import stage

# trimesh's viewer shows linear colours as they are, under one hard light.
TRUE_COLOURS = """<script>
renderer.outputEncoding = THREE.sRGBEncoding;
tracklight.intensity = 0.6;
scene.add(new THREE.AmbientLight(0xffffff, 0.5));
</script>"""
MEANINGS = {
    "text_match": "CLIP's cosine with the text; higher is better",
    "diversity": "how much seeds differ at one pose; higher is better",
    "source_text_match": "before adaptation",
    "source_diversity": "before adaptation",
    "kernel_distance": "to the target set; lower is better",
    "relative_diversity": "how much seeds differ, over how much the targets do; 1 is as much",
    "detail": "how far small features such as eyes are where the targets have them, from 0 to 1; higher is better",
    "look_carried": "1 if seeds that were alike before adaptation stay alike, and 0 if that is chance",
    "holes": "through a mesh, on average; 0 is best",
    "floaters": "loose pieces beside a mesh, on average, of which the small ones are not exported; 0 is best",
    "targets_yaw_spread_deg": "the standard deviation of the yaw that it was trained on",
    "yaw_error_deg": "between the camera and the face; lower is better",
    "estimated_yaw_error_deg": "the same, by a probe that was fitted on the source generators",
    "right_species": "the share of renders that the judge takes for the prompt's species",
    "targets_yaw_error_deg": "of the images that it was trained on",
    "targets_estimated_yaw_error_deg": "of the same images",
    "targets_right_species": "of the same images",
    "view_error": "difference in colour between two views of one surface; lower is better",
    "flatness": "about 0.55 for a ball, and 1 for a sheet",
    "shape_error": "from the visible surface to the true head; lower is better",
    "shape_missed": "from the true head's visible surface to the mesh; lower is better",
}


@stage(version=3)
def report(
    job: Job,
    prompt: str,
    texts: list[str],
    settings: dict[str, Any],
    metrics: Figures,
    targets: Output | None,
    adapted: Output,
    results: Output,
) -> Figures:
    """Writes report.html: before and after, targets, curves, metrics, settings, licences and a mesh that turns."""
    shown = {
        "Before and after": ("The source, five adapted views, and the shape.", results.files["contact-sheet.png"]),
        "Targets": ("What it was trained on.", targets.pictures[PREVIEW] if targets else None),
        "During training": ("One identity, above its depth.", adapted.pictures.get("preview-during-training.png")),
        "Losses": ("", adapted.pictures.get("preview-losses.png")),
    }
    mesh = next((file for name, file in results.files.items() if name.endswith(".glb")), None)
    write_page(
        "report.html",
        job.folder / "report.html",
        prompt=prompt,
        texts=texts,
        pictures=[(title, note, inline(job.store.read(file))) for title, (note, file) in shown.items() if file],
        viewer=mesh and scene_to_html(trimesh.load_scene(io.BytesIO(job.store.read(mesh)), "glb")) + TRUE_COLOURS,
        problems=[*metrics["problems"], *results.figures["problems"]],
        metrics={name: value for name, value in metrics.items() if isinstance(value, int | float)}
        | {f"share of {text}": share for text, share in metrics.get("subclass_shares", {}).items()},
        meanings=MEANINGS,
        licences=results.licences,
        settings=settings | {"evaluation protocol": metrics["protocol"]},
    )
    return {}
