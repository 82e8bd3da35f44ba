"""The sampler against diffusers' own pipelines, on the mini models."""

import json
import shutil

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    StableDiffusionDepth2ImgPipeline,
    StableDiffusionImg2ImgPipeline,
    UNet2DConditionModel,
)
from helpers import MINI
from published import SCHEDULER, write_model, write_tokenizer
from safetensors.torch import load_file, save_file

from podia import DivergedError, InputError, load_generator
from podia.bench.weights import UNET
from podia.models.depth import DepthEstimator, depth_condition, depth_from_pictures, depth_to_pictures
from podia.models.devices import CPU
from podia.models.diffusion.autoencoder import Autoencoder
from podia.models.diffusion.denoiser import Denoiser, Schedule
from podia.models.diffusion.sampler import HandoverConfig, SamplingConfig, Translator
from podia.models.diffusion.streamlined import Residual, is_plain, run_unet, streamline
from podia.models.diffusion.text import tokenize
from podia.models.images import from_bytes, to_bytes, to_pictures, usable_pictures
from podia.models.seeding import row_streams
from podia.models.views import render_seeds

GENERAL, DEPTH_GUIDED = MINI / "diffusion", MINI / "depth-diffusion"
TEXTS = ["horse", "pug dog", "elephant"]
SETTINGS = {"steps": 10, "return_step": 990, "guidance": 3}


@pytest.fixture(scope="module")
def sources():
    generator = load_generator("mini")
    pixels = to_bytes(render_seeds(generator, range(3), generator.config.rig.cameras(torch.tensor([-30.0, 0, 30]))))
    return from_bytes(pixels), DepthEstimator(DEPTH_GUIDED, CPU)(pixels)


def translate(sources, config, general=GENERAL, specialised=None, rows=(0, 1, 2)):
    denoisers = [
        d if d is None or isinstance(d, Denoiser) else Denoiser.load(d, TEXTS, CPU) for d in (general, specialised)
    ]
    translator, rows = Translator(Autoencoder.for_unet(GENERAL, CPU), denoisers[0], config, denoisers[1]), list(rows)
    return translator(sources[0][rows], [TEXTS[row] for row in rows], row_streams(0, "test", rows), sources[1][rows])


class AsNoisePredictor(torch.nn.Module):
    """The same function as a v-predicting UNet, expressed as noise."""

    def __init__(self, unet, alpha_bar):
        super().__init__()
        self.unet, self.alpha_bar, self.config, self.dtype, self.device = unet, alpha_bar, unet.config, unet.dtype, CPU

    def forward(self, sample, t, *arguments, **options):
        output = self.unet(sample, t, *arguments, **options | {"return_dict": True})
        output.sample = self.alpha_bar[t].sqrt() * output.sample + (1 - self.alpha_bar[t]).sqrt() * sample[:, :4]
        return output


def as_noise_predictor(folder):
    denoiser = Denoiser.load(folder, TEXTS, CPU, for_training=True)
    return Denoiser(
        AsNoisePredictor(denoiser.unet, denoiser.schedule.alpha_bar), Schedule(SCHEDULER), denoiser.embeddings
    )


@pytest.mark.parametrize("prediction", ["v_prediction", "epsilon"])
@pytest.mark.parametrize(("steps", "return_step", "strength"), [(30, 990, 0.99), (10, 700, 0.7), (5, 1000, 1.0)])
@pytest.mark.parametrize(
    ("folder", "pipeline_class"),
    [(GENERAL, StableDiffusionImg2ImgPipeline), (DEPTH_GUIDED, StableDiffusionDepth2ImgPipeline)],
)
def test_sampling_matches_diffusers(sources, folder, pipeline_class, steps, return_step, strength, prediction):
    pipeline, ours = pipeline_class.from_pretrained(folder, torch_dtype=torch.float32), folder
    if prediction == "epsilon":
        ours = as_noise_predictor(folder)
        pipeline.unet = ours.unet
        pipeline.scheduler.register_to_config(prediction_type="epsilon")
    options = {"strength": strength, "num_inference_steps": steps, "guidance_scale": 3, "output_type": "pt"}
    expected = pipeline(
        TEXTS, image=to_pictures(sources[0]), generator=row_streams(0, "test", range(3)), **options
    ).images
    actual = translate(sources, SamplingConfig(steps=steps, return_step=return_step, guidance=3), ours)
    torch.testing.assert_close(actual.clamp(-1, 1) / 2 + 0.5, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("linear", [True, False], ids=["sd2", "sd1"])
@pytest.mark.parametrize("size", [8, 7])
def test_a_streamlined_unet_equals_diffusers_own(linear, size):
    torch.manual_seed(0)
    shape = {"block_out_channels": (32, 32, 64, 64), "cross_attention_dim": 16, "use_linear_projection": linear}
    unet = UNet2DConditionModel(**UNET | shape | {"attention_head_dim": 2}).requires_grad_(False)
    noisy, t, context = torch.randn(2, 4, size, size), torch.tensor([400]), torch.randn(4, 5, 16)
    expected = unet(noisy.repeat(2, 1, 1, 1), t, context).sample
    assert is_plain(unet)
    torch.testing.assert_close(run_unet(streamline(unet), noisy, t, context), expected, atol=1e-4, rtol=0)


def test_no_block_of_a_vae_escapes_streamlining():
    blocks = [block for block in Autoencoder(GENERAL, CPU).vae.modules() if hasattr(block, "resnets")]
    assert {type(residual) for block in blocks for residual in block.resnets} == {Residual}


def test_a_vae_with_the_published_names_for_its_attention_loads_whole(tmp_path):
    vae, images = AutoencoderKL(block_out_channels=[32]).eval(), torch.rand(1, 3, 8, 8)
    write_model(tmp_path / "vae", dict(vae.config), vae, "diffusion_pytorch_model")
    assert "encoder.mid_block.attentions.0.query.weight" in load_file(next(tmp_path.glob("vae/*.fp16.safetensors")))
    expected = vae.encode(images).latent_dist.mean * 0.18215
    torch.testing.assert_close(Autoencoder(tmp_path, CPU).encode(images), expected, atol=1e-3, rtol=0)


def test_an_unusual_unet_is_left_to_diffusers(tmp_path):
    folder = shutil.copytree(GENERAL, tmp_path / "model")
    config = json.loads((folder / "unet" / "config.json").read_text())
    (folder / "unet" / "config.json").write_text(json.dumps(config | {"act_fn": "mish"}))
    assert (Denoiser.load(GENERAL, TEXTS, CPU).streamlined, Denoiser.load(folder, TEXTS, CPU).streamlined) == (
        True,
        False,
    )


def test_eta_0_and_1_are_each_model_alone(sources):
    general, specialised = (
        translate(sources, SamplingConfig(**SETTINGS), folder) for folder in (GENERAL, DEPTH_GUIDED)
    )
    never, halfway, always = (
        translate(sources, HandoverConfig(**SETTINGS, eta=eta), specialised=DEPTH_GUIDED) for eta in (0, 0.5, 1)
    )
    assert torch.equal(never, general) and torch.equal(always, specialised)
    assert not torch.equal(halfway, general) and not torch.equal(halfway, specialised)


def test_a_handover_between_two_forms_of_one_model_changes_nothing(sources):
    """This fails if the solver forgets its history there, or if v is not converted."""
    handed_over = translate(sources, HandoverConfig(**SETTINGS, eta=0.5), specialised=as_noise_predictor(GENERAL))
    torch.testing.assert_close(handed_over, translate(sources, SamplingConfig(**SETTINGS)), atol=1e-3, rtol=0)


def test_a_row_is_the_same_alone_or_in_a_batch(sources):
    config = HandoverConfig(**SETTINGS, eta=0.5)
    alone = torch.cat([translate(sources, config, specialised=DEPTH_GUIDED, rows=[row]) for row in range(3)])
    torch.testing.assert_close(alone, translate(sources, config, specialised=DEPTH_GUIDED), atol=1e-3, rtol=0)


def test_the_papers_timesteps():
    schedule, config = Schedule(SCHEDULER | {"timestep_spacing": "leading"}), HandoverConfig()
    timesteps = config.timesteps(schedule)
    assert (timesteps[0], timesteps[-1], len(timesteps)) == (966, 33, 29)
    assert [t for t in timesteps if config.is_specialised(t, schedule)][-1] == 633
    assert [SamplingConfig(return_step=step).timesteps(schedule)[0] for step in (500, 1000)] == [499, 999]
    with pytest.raises(InputError, match="return_step is 1"):
        SamplingConfig(return_step=1).timesteps(schedule)


@pytest.mark.parametrize(("bias", "message"), [(torch.nan, "NaN"), (-1e3, "blank")])
def test_a_broken_image_is_never_returned(sources, bias, message):
    translator = Translator(Autoencoder(GENERAL, CPU), Denoiser.load(GENERAL, TEXTS, CPU), SamplingConfig(steps=2))
    translator.autoencoder.vae.decoder.conv_out.bias.fill_(bias)
    with pytest.raises(DivergedError, match=message):
        next(usable_pictures(translator(sources[0], TEXTS, row_streams(0, "test", range(3))), "It"))


def test_depth_is_large_when_near_and_survives_the_store(sources):
    condition = depth_condition(sources[1], 16)
    assert (condition[:, 0, 8, 8] > 0.5).all() and (condition[:, 0, 0, 0] < 0).all()
    stored = depth_from_pictures(depth_to_pictures(sources[1]))
    torch.testing.assert_close(depth_condition(stored, 16), condition, atol=1e-4, rtol=0)
    assert depth_condition(torch.full((1, 1, 50, 50), 3.3), 16).unique().tolist() == [-1]


def test_the_published_tokenizer_pads_with_an_exclamation_mark(tmp_path):
    write_tokenizer(tmp_path / "tokenizer", ["horse"])
    (ids,) = tokenize(tmp_path, ["Horse"]).tolist()
    assert (
        ids == [49406, json.loads((tmp_path / "tokenizer" / "vocab.json").read_text())["horse</w>"], 49407] + [0] * 74
    )
    with pytest.raises(InputError, match="is 82 tokens long, and the text encoder reads 77"):
        tokenize(tmp_path, ["x" * 80])


@pytest.mark.parametrize("file", ["unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"])
def test_a_missing_tensor_is_refused(tmp_path, file):
    folder = shutil.copytree(GENERAL, tmp_path / "model")
    tensors = load_file(GENERAL / file)
    name, _ = tensors.popitem()
    save_file(tensors, folder / file, {"format": "pt"})
    with pytest.raises(InputError, match=f"lacks 1 tensors, such as .*{name}"):
        Denoiser.load(folder, TEXTS, CPU)
