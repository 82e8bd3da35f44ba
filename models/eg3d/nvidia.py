"""The architecture and weights of the networks in an NVIDIA or DATID-3D snapshot.

Sizes come from tensor shapes and options from attributes, because the stored constructor arguments can be stale.
"""

from itertools import count, takewhile
from typing import Any

from torch import Tensor

from podia.models.cameras import FACE_FOCAL, Rig, focal_from_fov
from podia.models.eg3d.discriminator import DiscriminatorConfig
from podia.models.eg3d.generator import GeneratorConfig, UpsamplerConfig
from podia.models.eg3d.unpickle import Record, Sealed
from podia.models.volume import Volume

_UNUSED = ("resample_filter", "dataset_label_std")  # a constant, and a statistic of the training set


def weights(network: Record) -> dict[str, Tensor]:
    found = {name: value for name, value in network.walk() if not name.endswith(_UNUSED)}
    if strangers := [name for name, value in found.items() if not isinstance(value, Sealed)]:
        raise TypeError(f"{strangers[0]} is not a tensor")
    return {name: value.tensor for name, value in found.items()}


def generator_config(network: Record) -> GeneratorConfig:
    tensors, options = weights(network), {**network["rendering_kwargs"]}
    if options["clamp_mode"] != "softplus":
        raise ValueError(f"clamp_mode is {options['clamp_mode']!r}")
    w_dim, mapping_inputs = tensors["backbone.mapping.fc0.weight"].shape
    decoder_width, plane_channels = tensors["decoder.net.0.weight"].shape
    sizes = takewhile(
        lambda size: f"b{size}" in network.child("backbone.synthesis")["_modules"], (4 << n for n in count())
    )
    return GeneratorConfig(
        z_dim=mapping_inputs - w_dim,
        w_dim=w_dim,
        mapping_layers=_mapping_layers(network.child("backbone.mapping")),
        camera_scale=0 if options["c_gen_conditioning_zero"] else options.get("c_scale", 0),
        widths=tuple(len(tensors[f"backbone.synthesis.b{size}.conv1.weight"]) for size in sizes),
        clamp=network.child("backbone.synthesis.b4.conv1")["conv_clamp"],
        plane_channels=plane_channels,
        plane_axes=_plane_axes(network.child("renderer")["plane_axes"].tensor),
        decoder_width=decoder_width,
        decoder_rate=network.child("decoder.net.0")["bias_gain"],
        feature_channels=len(tensors["decoder.net.2.weight"]) - 1,
        render_resolution=network["neural_rendering_resolution"],
        volume=Volume(
            box=options["box_warp"],
            limits=None if options["ray_start"] == "auto" else (options["ray_start"], options["ray_end"]),
            coarse_samples=options["depth_resolution"],
            fine_samples=options["depth_resolution_importance"],
            even_in_disparity=options["disparity_space_sampling"],
            white_background=options.get("white_back", False),
        ),
        upsampler=_upsampler_config(network, tensors),
        rig=_rig(options),
    )


def discriminator_config(network: Record) -> DiscriminatorConfig:
    tensors = weights(network)
    sizes = takewhile(lambda size: f"b{size}" in network["_modules"], (8 << n for n in count()))
    return DiscriminatorConfig(
        widths=(len(tensors["b4.conv.weight"]), *(len(tensors[f"b{size}.conv0.weight"]) for size in sizes)),
        mapping_layers=_mapping_layers(network.child("mapping")),
        clamp=network.child("b4.conv")["conv_clamp"],
        group_size=network.child("b4.mbstd")["group_size"],
    )


def _mapping_layers(mapping: Record) -> int:
    return sum(name.startswith("fc") for name in mapping["_modules"])


def _plane_axes(matrices: Tensor) -> Any:
    """Each plane's matrix is a permutation whose first two rows pick its coordinates."""
    names = {(1, 0, 0): "x", (0, 1, 0): "y", (0, 0, 1): "z"}
    return tuple(names[tuple(u)] + names[tuple(v)] for u, v, _ in matrices.tolist())


def _upsampler_config(network: Record, tensors: dict[str, Tensor]) -> UpsamplerConfig:
    module = network.child("superresolution")
    size, output_size = module["input_resolution"], network["img_resolution"]
    return UpsamplerConfig(
        input_resolution=size,
        output_resolution=output_size,
        widths=(
            len(tensors["superresolution.block0.conv1.weight"]),
            len(tensors["superresolution.block1.conv1.weight"]),
        ),
        clamp=module.child("block0.conv1")["conv_clamp"],
        antialias=module.get("sr_antialias", False),
        noise=network["rendering_kwargs"]["superresolution_noise_mode"] != "none",
        adds_to_raw=output_size == 2 * size and network["neural_rendering_resolution"] == size,
    )


def _rig(options: dict[str, Any]) -> Rig:
    """No pickle stores a focal length. The ShapeNet cars, known by their radius, get a wider lens than faces."""
    radius = options.get("avg_camera_radius", 2.7)
    focal = focal_from_fov(45) if radius == 1.7 else FACE_FOCAL
    return Rig(radius=radius, pivot=options.get("avg_camera_pivot", (0, 0, 0)), focal=focal)
