"""CG-NeRF: its layers against the supplement, its losses against independent values, and its commands."""

import io
import json
import math
import shutil

import numpy as np
import pytest
import torch
import trimesh
from helpers import MINI, kernels_on, relative_error, true_heads
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import podia
from podia.bench.plain_cgnerf import plain_critic_loss, plain_generator_loss
from podia.cli import main
from podia.flows.cgnerf import CgNerfRecipe
from podia.models.cgnerf import conditions, losses, splits
from podia.models.cgnerf.discriminator import CoordConv, Critic, CriticConfig
from podia.models.cgnerf.generator import CgNerf, CgNerfConfig, Conditioning, mixed_styles
from podia.models.cgnerf.training import CgNerfTrainer, Examples, PosePrior, TrainingConfig
from podia.models.devices import Batch
from podia.models.images import from_bytes, stack_pictures, to_bytes, to_pictures
from podia.models.mini.evaluation import shares
from podia.models.mini.judge import Judge
from podia.models.training import train
from podia.presets import CGNERF, read_settings, validate

JUDGE = Judge.load(MINI / "judge.safetensors")


def test_the_discriminator_is_table_1():
    with torch.device("meta"):
        critic, shapes = Critic(CriticConfig()), []
        for layer in critic.modules():
            if isinstance(layer, CoordConv) or layer is critic.out:
                layer.register_forward_hook(lambda _, x, y: shapes.append((x[0].shape[1], *y.shape[1:3])))
        critic.joint(
            torch.cat([critic.blocks(critic.adapter(torch.empty(1, 3, 128, 128))), torch.empty(1, 712, 4, 4)], 1)
        )
        critic.out(torch.empty(1, 400, 2, 2))
    assert shapes == [
        *((64, 128, 128), (128, 128, 128), (128, 256, 64), (256, 256, 64), (256, 400, 32), (400, 400, 32)),
        *((400, 400, 16), (400, 400, 16), (400, 400, 8), (400, 400, 8), (1112, 400, 4), (400, 400, 4), (400, 3, 1)),
    ]


@torch.no_grad()
def test_the_generator_has_the_supplements_sizes_and_keeps_shape_from_appearance():
    generator = CgNerf(CgNerfConfig())
    z = generator.latents([0])
    ws = generator.styles(torch.cat([z, torch.cat([z[:, :100], -z[:, 100:]], 1)]))
    made = generator(ws, generator.config.rig.cameras([0.0, 0]))
    assert (z.shape, ws.shape, generator.shape_mapping[0].in_features) == ((1, 200), (2, 9, 2 * 256), 512 + 100)
    assert (made.features.shape, made.image.shape, len(generator.decoder)) == ((2, 256, 32, 32), (2, 3, 128, 128), 3)
    assert generator.config.volume.coarse_samples == 48 and torch.equal(ws[0, :5], ws[1, :5])
    assert torch.allclose(*made.depth) and not torch.allclose(*made.image)


@pytest.mark.parametrize(
    ("name", "view", "weight", "spread"),
    [("celeba-hq", 30, 30, (0.3, 0.155)), ("cats", 12, 20, (0.7, 0.4)), ("cub-200", 30, 2, (math.pi, 2.97 / 2))],
)
def test_the_presets_are_the_supplements(name, view, weight, spread):
    recipe = validate(CgNerfRecipe, read_settings(name, folder=CGNERF))
    assert math.degrees(2 * math.atan(0.5 / recipe.generator.rig.focal)) == pytest.approx(view)
    assert np.radians([recipe.poses.yaw, recipe.poses.pitch]) == pytest.approx(spread, abs=1e-3)
    assert [(x.pose_weight, x.diversity_weight, x.batch) for x in recipe.phases] == [(weight, 0, 16), (weight, 0.5, 16)]
    assert sum(phase.steps for phase in recipe.phases) == 100_000


def test_each_loss_by_hand():
    zero, three = torch.zeros(1), torch.tensor([math.log(3)])
    assert float(losses.matching_loss(three, zero, three)) == pytest.approx(math.log(4 / 3) + math.log(2 * 4) / 2)
    images, matching = torch.ones(1, 1, 1, 2, requires_grad=True), torch.ones(1, 1, requires_grad=True)
    logits = images.flatten(1) @ torch.tensor([0.6, 0.8]) + matching[:, 0]  # both gradients have length 1
    assert losses.matching_penalty(logits, images, matching).item() == pytest.approx(2**6)
    assert float(losses.pose_distance(torch.tensor([[math.pi / 3, 2 * math.pi]]), torch.zeros(1, 2))) == pytest.approx(
        0.25
    )
    assert float(losses.diversity(torch.tensor([1.0, -1]), torch.tensor([0.5, 1]))) == 1.25


def small_trainer(micro_batch=4):
    torch.manual_seed(0)
    shape = CgNerfConfig(
        code_size=4,
        width=16,
        decoder_widths=(8, 8, 8),
        render_resolution=4,
        samples=6,
        conditioning=Conditioning(size=8),
    )
    examples = Examples(torch.randint(256, [9, 3, 16, 16]).byte(), {"color": torch.randn(9, 8) / 3}, [], None, None)
    networks = CgNerf(shape), Critic(CriticConfig(widths=(4, 8, 8), matching_size=16))
    return CgNerfTrainer(
        TrainingConfig(steps=2, batch=4, diversity_weight=0.5), PosePrior(), *networks, examples, Batch(micro_batch)
    )


def test_the_folded_networks_give_the_plain_equations_losses_and_gradients():
    trainer = small_trainer()
    draw = trainer.draw()
    for ours, plain, network in (
        (trainer.generator_losses, plain_generator_loss, trainer.generator),
        (lambda part: trainer.critic_losses(part, True), plain_critic_loss, trainer.critic),
    ):
        totals = sum(ours(draw).values()), plain(trainer, draw)
        gradients = [
            torch.cat([x.flatten() for x in torch.autograd.grad(total, [*network.parameters()])]) for total in totals
        ]
        assert relative_error(*totals) < 1e-4 and relative_error(*gradients) < 1e-2


def test_splitting_a_batch_changes_nothing_and_mixed_precision_little():
    whole, parts = (train(small_trainer(size), 2, 0) for size in (4, 3))
    assert all(parts[name] == pytest.approx(values, rel=0.02, abs=1e-4) for name, values in whole.items())
    generator = podia.load_generator(CGNERF / "mini", device="cpu")
    inputs = generator.styles(generator.latents([0])), generator.config.rig.cameras(20)
    with torch.autocast("cpu", torch.bfloat16):
        rough = generator(*inputs).image
    assert (rough - generator(*inputs).image).square().mean() < 4 * 10**-3.5


def test_a_caption_gives_up_to_25_tokens_in_order():
    chosen = conditions.some_tokens(list(range(60)))
    assert (
        len(chosen) == 25
        and chosen == sorted(set(chosen)) != list(range(25))
        and conditions.some_tokens([7, 3]) == [7, 3]
    )


def test_mixing_replaces_frequencies_or_phases_layer_by_layer():
    mixed = mixed_styles(torch.zeros(1, 3, 4), torch.ones(1, 3, 4), frequencies=False, phases=True)
    assert mixed[2].tolist() == [[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]] and len(mixed) == 4


def test_resaved_copies_are_found_and_other_heads_are_not():
    pictures = to_pictures(true_heads("pig", 12)[0])
    pictures[3].resize((200, 200)).save(saved := io.BytesIO(), "JPEG", quality=70)
    pixels = stack_pictures([*pictures, pictures[0], Image.open(saved).resize((64, 64))])
    assert splits.first_copies(splits.thumbnails(pixels)) == list(range(12))


@given(st.lists(st.sampled_from("abcdefghijklmnopqrst"), min_size=60, max_size=200).filter(lambda x: len(set(x)) > 12))
def test_a_split_covers_every_row_once_and_keeps_groups_whole(groups):
    sets = splits.split(range(len(groups)), groups, 0.1, 0)
    assert sorted(row for rows in sets.values() for row in rows) == list(range(len(groups))) and all(sets.values())
    assert sum(len({groups[row] for row in rows}) for rows in sets.values()) == len(set(groups))


def judged(paths):
    return JUDGE.verdict(from_bytes(stack_pictures(Image.open(path) for path in paths if "seed" in path.name)))


@pytest.mark.parametrize("form", ["color", "grayscale", "sketch", "lowres", "drawn", "text"])
def test_mini_samples_are_the_conditions_species_and_turn_with_the_camera(tmp_path, form):
    head = true_heads("elephant", 1)[0]
    to_pictures(-conditions.sketch(head) if form == "drawn" else head)[0].save(tmp_path / "head.png")
    given = (
        {"text": "An elephant!"}
        if form == "text"
        else {"image": tmp_path / "head.png", "form": form.replace("drawn", "sketch")}
    )
    assert shares(judged(podia.sample_cgnerf("mini", tmp_path, seeds=[0, 1], **given)).kinds) == {"elephant": 1}
    assert abs(judged(podia.render(tmp_path / "generator", [0], tmp_path, yaw=25)).judged_yaw - 25) < 8


def test_an_edit_changes_only_its_region_and_the_other_commands_take_its_generator(tmp_path, capsys):
    for kind in ("rabbit", "pig"):
        to_pictures(true_heads(kind, 1, yaw=0.0)[0])[0].save(tmp_path / f"{kind}.png")
    files = [f"--image={tmp_path / 'pig.png'}", f"--paste={tmp_path / 'rabbit.png'}", f"--out={tmp_path}"]
    assert main(["cgnerf", "edit", "mini", "--region=0,0,1,0.25", "--json", *files]) == 0
    assert len(json.loads(capsys.readouterr().out)["files"]) == 8
    base, donor, edited = np.asarray(Image.open(tmp_path / "edit.png"))[:, :64].reshape(3, 64, 64, 3)
    assert (edited[:16] == donor[:16]).all() and (edited[16:] == base[16:]).all()
    assert trimesh.load_mesh(podia.mesh(tmp_path / "generator", [0], tmp_path, resolution=48)[0]).volume > 0.01
    assert podia.video(tmp_path / "generator", [0, 1], tmp_path, interpolate=True, frames=2).stat().st_size


def test_a_pen_drawing_is_a_sketch_and_a_grey_photo_is_not():
    ImageDraw.Draw(drawing := Image.new("RGB", (64, 64), "white")).ellipse((10, 8, 54, 56), outline="black", width=2)
    assert conditions.is_drawing(from_bytes(stack_pictures([drawing])))
    assert not any(
        conditions.is_drawing(conditions.grey(true_heads(kind, 1)[0])) for kind in ("sheep", "rabbit", "horse")
    )


def test_training_from_a_folder_is_cached_names_unreadable_pictures_and_can_be_sampled(tmp_path, prefect_server):
    (data := tmp_path / "data").mkdir()
    for index, pixels in enumerate(to_bytes(true_heads("cat", 12)[0])):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(data / f"{index}.png")
        (data / f"{index}.txt").write_text("cat\ngrey cat")
    (data / "broken.jpg").write_bytes(b"")
    settings = {
        f"{phase}.{key}": x
        for phase in ("warmup", "diversify")
        for key, x in (("steps", 2), ("batch", 2), ("fit_weight", 0))
    }
    options = {"preset": "mini", "store": tmp_path / "store", "conditions": ["sketch", "text"]}
    first = podia.train_cgnerf(data, settings=settings | {"fit.steps": 1}, **options)
    assert "'broken.jpg'" in first.stages[0].figures["left_out"][0] and first.stages[1].figures["train"] == 8
    assert [row["condition"] for row in first.metrics] == ["sketch", "text"] and first.metrics[0][
        "frechet_distance"
    ] > 0
    again = podia.train_cgnerf(data, settings=settings | {"fit.steps": 1, "diversify.pose_penalty": False}, **options)
    assert [stage.name for stage in again.stages if stage.status == "ran"] == ["cgnerf", "measure"]
    shutil.rmtree(again.stages[-1].uri)
    listed = [(run.method, run.status) for run in podia.runs(tmp_path / "store")]
    assert listed == [("cgnerf", "finished"), ("cgnerf", "unfinished")]
    (resumed,) = podia.resume(store=tmp_path / "store")
    assert (resumed.run, resumed.model, resumed.metrics) == (again.run, again.model, again.metrics)
    assert podia.sample_cgnerf(first.model, tmp_path / "out", text="cat", seeds=[0])[0].exists()
    with pytest.raises(podia.InputError, match="not trained on the condition 'color'"):
        podia.sample_cgnerf(first.model, tmp_path / "out", image=data / "0.png")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("encoder", "http://127.0.0.1:9/clip", "give it as --encoder"), ("digest", "0", "has changed")],
)
def test_a_model_gets_no_other_encoder_unasked(tmp_path, key, value, message):
    record = json.loads((path := shutil.copytree(CGNERF / "mini", tmp_path / "model") / "cgnerf.json").read_text())
    record["config"]["conditioning"][key] = value
    path.write_text(json.dumps(record))
    with pytest.raises(podia.InputError, match=message):
        podia.sample_cgnerf(path.parent, tmp_path, text="cat")


def test_the_blending_kernel_serves_this_generator_too():
    results = []
    for enabled in (True, False):
        trainer = small_trainer()
        with kernels_on(enabled):
            (loss := trainer.generator_losses(trainer.draw())["diversity"]).backward()
        results.append((loss, trainer.generator.siren[0].weight.grad))
    assert all(relative_error(*pair) < 1e-3 for pair in zip(*results, strict=True))
