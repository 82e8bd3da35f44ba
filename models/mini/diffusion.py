"""Trains mini's Stable Diffusion: a VAE, a general UNet with its text encoder, MiDaS, and a depth-guided UNet."""

from collections.abc import Callable

import torch
from diffusers import AutoencoderKL, DEISMultistepScheduler, UNet2DConditionModel
from torch import Tensor, nn
from torch.nn.functional import grid_sample, interpolate, l1_loss, mse_loss, pad
from transformers import CLIPTextModel, DPTConfig, DPTForDepthEstimation, DPTImageProcessor

from podia.models.depth import DepthEstimator, depth_condition
from podia.models.devices import CPU
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser, Schedule
from podia.models.diffusion.folders import copy_parts, save_half, write_index
from podia.models.diffusion.text import tokenize
from podia.models.images import from_bytes, resize
from podia.models.mini.photos import CAPTIONS, Photos, draw_captions
from podia.models.mini.tokenizer import text_config, write_tokenizer
from podia.models.mini.workshop import Workshop
from podia.models.mini.world import RESOLUTION, wall_nearness

GENERAL, DEPTH_GUIDED = "diffusion", "depth-diffusion"
LATENT_SIZE = RESOLUTION // 4
BATCH = 48
STRETCH = 0.5


def build_vae(shop: Workshop) -> None:
    photos = shop.photos()
    vae = AutoencoderKL(
        block_out_channels=(16, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=RESOLUTION,
    )

    def loss() -> Tensor:
        images = photos.images(photos.draw(8))
        posterior = vae.encode(images).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        divergence: Tensor = posterior.kl().mean() / posterior.mean[0].numel()
        return l1_loss(decoded, images) + 2 * mse_loss(decoded, images) + 3e-3 * divergence

    shop.fit(vae, loss, steps=4500, learning_rate=4e-3)
    vae.register_to_config(scaling_factor=1 / float(vae.encode(photos.images(photos.draw(256))).latent_dist.mean.std()))
    save_half(vae, shop.out / GENERAL / "vae")


def build_unet(shop: Workshop) -> None:
    folder = shop.out / GENERAL
    write_tokenizer(folder / "tokenizer")
    # v, because a small model's error in the noise swamps the image at the timesteps that decide pose and species.
    scheduler = DEISMultistepScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        steps_offset=1,
    )
    scheduler.save_pretrained(folder / "scheduler")
    encoder, texts = CLIPTextModel(text_config()), ["", *CAPTIONS]
    nn.init.normal_(encoder.get_input_embeddings().weight, std=0.5)
    tokens = tokenize(folder, texts)
    denoiser = Denoiser(_unet(in_channels=4), Schedule.load(folder), {})
    denoising = _denoising_loss(shop, denoiser)

    def loss() -> Tensor:
        denoiser.embeddings = dict(zip(texts, encoder(tokens).last_hidden_state, strict=True))
        return denoising()

    shop.fit(nn.ModuleList([denoiser.unet, encoder]), loss, steps=11_000, learning_rate=2.5e-3)
    save_half(encoder, folder / "text_encoder")
    save_half(denoiser.unet, folder / "unet")
    write_index(folder)


def build_depth_network(shop: Workshop) -> None:
    photos = shop.photos()
    network = DPTForDepthEstimation(
        DPTConfig(
            image_size=RESOLUTION,
            patch_size=8,
            hidden_size=48,
            intermediate_size=96,
            num_hidden_layers=4,
            num_attention_heads=3,
            backbone_out_indices=[0, 1, 2, 3],
            readout_type="ignore",
            reassemble_factors=[2, 1, 0.5, 0.25],
            neck_hidden_sizes=[24, 24, 24, 24],
            fusion_hidden_size=16,
        )
    )
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.reset_parameters()  # the library's deviation of 0.02 suits far wider layers
    nn.init.constant_(network.head.head[-2].bias, 0.5)  # or the final ReLU starts dead

    def loss() -> Tensor:
        rows = photos.draw(16)
        return l1_loss(network(photos.images(rows)).predicted_depth, _true_depth(photos, rows)[:, 0])

    shop.fit(network, loss, steps=4000, learning_rate=3e-3)
    processor = DPTImageProcessor(size={"height": RESOLUTION, "width": RESOLUTION}, resample=2)
    processor.save_pretrained(shop.out / DEPTH_GUIDED / "feature_extractor")
    save_half(network, shop.out / DEPTH_GUIDED / "depth_estimator")


def build_depth_unet(shop: Workshop) -> None:
    """As the published one was made: the general UNet, trained on with one more channel that starts at zero.

    In so small a world an exact outline gives the species away, and the model would stop reading its text. So each
    picture's own depth map is stretched at random first.
    """
    folder = shop.out / DEPTH_GUIDED
    denoiser = Denoiser.load(shop.out / GENERAL, CAPTIONS, CPU, for_training=True)
    weights = denoiser.unet.state_dict()
    weights["conv_in.weight"] = pad(weights["conv_in.weight"], (0, 0, 0, 0, 0, 1))
    denoiser.unet = _unet(in_channels=5)
    denoiser.unet.load_state_dict(weights)
    estimator = DepthEstimator(folder, CPU)
    depths = _both_ways(shop.photos(), lambda pixels: resize(estimator(pixels), 2 * LATENT_SIZE))
    shop.fit(denoiser.unet, _denoising_loss(shop, denoiser, depths), steps=1500, learning_rate=1e-3)
    copy_parts(shop.out / GENERAL, ("vae", "scheduler", "text_encoder", "tokenizer"), folder)
    save_half(denoiser.unet, folder / "unet")
    write_index(folder)


def _unet(in_channels: int) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=LATENT_SIZE,
        in_channels=in_channels,
        block_out_channels=(32, 48, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        cross_attention_dim=text_config().hidden_size,
        attention_head_dim=2,
        norm_num_groups=8,
        time_embedding_dim=64,
        use_linear_projection=True,
    )


def _both_ways(photos: Photos, encode: Callable[[Tensor], Tensor]) -> Tensor:
    """Encodings [2, N, ...] of the pictures and of their mirror images."""
    sides = (photos.pixels, photos.pixels.flip(3))
    return torch.stack([torch.cat([encode(batch) for batch in pixels.split(64)]) for pixels in sides])


def _true_depth(photos: Photos, rows: Tensor) -> Tensor:
    """Relative inverse depth [N, 1, R, R] of head and wall, scaled to about 0 to 2."""
    head = 1 / photos.depth[rows].float().clamp_min(1)
    return (10 * wall_nearness(photos.cameras(rows)).lerp(head, photos.coverage[rows].float()) - 2.2).clamp_min(0.1)


def _stretched(maps: Tensor) -> Tensor:
    """Maps [N, 1, R, R] whose rows are widened and moved smoothly at random. The midline and the edges stay."""
    count, size = len(maps), maps.shape[-1]
    widen, move = (STRETCH * interpolate(torch.randn(count, 2, 4), size, mode="linear"))[..., None].unbind(1)
    x = (torch.arange(size) + 0.5) * 2 / size - 1
    y = x[:, None]
    grid = torch.broadcast_tensors(x.sign() * x.abs() ** widen.exp(), y + 0.6 * move * (1 - y**2))
    return grid_sample(maps, torch.stack(grid, -1), padding_mode="border", align_corners=False)


def _denoising_loss(shop: Workshop, denoiser: Denoiser, depths: Tensor | None = None) -> Callable[[], Tensor]:
    photos, autoencoder = shop.photos(), Autoencoder(shop.out / GENERAL, CPU)
    latents = _both_ways(photos, lambda pixels: autoencoder.encode(from_bytes(pixels)))

    def loss() -> Tensor:
        side, rows = torch.randint(2, [BATCH]), photos.draw(BATCH)
        if depths is None:
            t, depth = torch.randint(len(denoiser.schedule.alpha_bar), [BATCH]), None
        else:
            t = denoiser.schedule.draw_timesteps(BATCH, skew=3)
            depth = depth_condition(_stretched(depths[side, rows]), LATENT_SIZE)
        captions = draw_captions(photos.kinds[rows])
        return denoiser.loss(*denoiser.exercise(latents[side, rows], t, captions, depth, text_dropout=0.1))

    return loss
