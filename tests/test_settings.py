"""Prompts, presets and the text that users type."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podia import InputError
from podia.cli.generators import parse_seeds
from podia.flows.recipe import Recipe
from podia.flows.request import Request
from podia.models.diffusion.prompts import PromptConfig
from podia.models.mini.photos import WORDS
from podia.presets import parse_override, read_settings, validate


def recipe(preset="mini", file=None, **overrides):
    return validate(Recipe, read_settings(preset, file, overrides))


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("a horse", "a FHD photo of a face of a horse"),
        ("  a\tred {fox} ", "a FHD photo of a face of a red {fox}"),
        ("A Photo of my cat", "A Photo of my cat"),
        ("a 3D render of a robot", "a 3D render of a robot"),
        ("Horse", "a FHD photo of a face of a Horse"),
        ("doraemon", "a 3D render of Doraemon"),
    ],
)
def test_the_template_and_the_papers_short_names(prompt, text):
    assert PromptConfig().texts(prompt) == [text]


def test_a_template_of_ones_own_also_applies_to_short_names():
    assert PromptConfig(template="a statue of a {}").texts("horse") == ["a statue of a horse"]


def test_a_joined_emoji_is_text_and_a_colour_code_is_not():
    assert PromptConfig(template="{}").texts("a\u00a0\U0001f469\u200d\U0001f4bb") == ["a \U0001f469\u200d\U0001f4bb"]
    with pytest.raises(InputError, match="control character"):
        PromptConfig().texts("\x1b[32ma horse")


def test_subclasses():
    config = PromptConfig(template="a sketch of {}")
    assert config.texts("a dog", ["a pug", "a husky", "a pug"]) == ["a sketch of a pug", "a sketch of a husky"]
    counts = {
        name: len(config.texts(name, debias=True)) for name in ("a Bear", "dog", "Zootopia", "3D animation characters")
    }
    assert list(counts.values()) == [4, 11, 9, 9]
    assert config.texts("a human face", debias=True)[-1] == "a FHD photo of a person in their 80s"
    with pytest.raises(InputError, match="--subclass"):
        config.texts("a horse", debias=True)


def test_mini_keeps_the_words_it_knows():
    prompts = recipe().prompts
    assert sorted(prompts.vocabulary) == sorted(WORDS)
    assert prompts.texts("A majestic HORSE!") == ["horse"]
    assert prompts.texts("a dog", debias=True) == ["pug dog", "beagle", "rottweiler", "husky"]
    with pytest.raises(InputError, match=r"know nothing in 'a teapot'.*elephant"):
        prompts.texts("a teapot")
    with pytest.raises(InputError, match="cannot tell"):
        prompts.texts("a bear", debias=True)


def test_full_is_the_papers_recipe():
    full = recipe("full")
    assert full.synthesize.sampling.model_dump() == {"steps": 30, "return_step": 990, "guidance": 10, "eta": 0.4}
    tuning = full.finetune
    assert (tuning.kimg, tuning.batch, tuning.learning_rate, tuning.r1_gamma, tuning.density_weight) == (
        50,
        20,
        0.002,
        5,
        0.25,
    )
    assert (
        full.synthesize.count,
        full.pairs.count * (2 + full.pairs.source.translations + full.pairs.other.translations),
    ) == (1000, 30_000)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"finetune.kimgs": 1}, "no setting 'finetune.kimgs'. Did you mean 'finetune.kimg'"),
        ({"fintune.kimg": 1}, "no setting 'fintune.kimg'. Did you mean 'finetune.kimg'"),
        ({"eta": 1}, "Did you mean 'synthesize.sampling.eta'"),
        ({"synthesize.sampling.eta": 2}, "eta cannot be 2"),
        ({"finetune.kimg": "many"}, "finetune.kimg cannot be 'many'"),
        ({"finetune.learning_rate": float("inf")}, "learning_rate cannot be inf"),
        ({"synthesize.count": 9999}, "render.count is only"),
        ({"prompts.template": "a face"}, "needs {}"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        recipe(**overrides)


def test_a_settings_file_from_windows_with_a_model_beside_it(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_bytes('[finetune]\r\nkimg = 3\r\nseed = 1\r\n[models]\r\nsource = "./my.pkl"\r\n'.encode("utf-8-sig"))
    mine = recipe(file=file, **{"finetune.seed": 2})
    assert (mine.finetune.kimg, mine.finetune.seed, mine.finetune.batch) == (3, 2, recipe().finetune.batch)
    assert mine.models.source == str(tmp_path / "my.pkl")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("k=3", 3),
        ("k = 1e-5", 1e-5),
        ("k=[0, 1]", [0, 1]),
        ("k=true", True),
        ("k=a b=c", "a b=c"),
        ("k=/m.pkl#sha256=0", "/m.pkl#sha256=0"),
    ],
)
def test_overrides(text, value):
    assert parse_override(text) == ("k", value)


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 5)), min_size=1, max_size=5))
def test_seed_lists(spans):
    text = ", ".join(f"{start}-{start + extra}" if extra else str(start) for start, extra in spans)
    assert parse_seeds(text) == [start + offset for start, extra in spans for offset in range(extra + 1)]


@pytest.mark.parametrize("text", ["", "3-1", "-1", "1,,2", "one", "0-4000000000"])
def test_bad_seed_lists(text):
    with pytest.raises(InputError, match="--seeds"):
        parse_seeds(text)


def test_a_changed_table_keeps_its_other_settings():
    request = Request(prompt="a horse", settings={"finetune": {"kimg": 2}}).changed({"finetune": {"seed": 1}})
    assert request.settings == {"finetune": {"kimg": 2, "seed": 1}}
