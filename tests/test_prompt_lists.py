"""Lists of prompts as people save them."""

import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from podia import InputError
from podia.prompt_lists import Entry, read_prompt_list

EXPECTED = [
    Entry(prompt="a dog, old", subclasses=("a pug", "a husky"), seed=3),
    Entry(prompt="=馬", cron="0 2 * * 1,3"),
]


def read(folder, text, name="list.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return read_prompt_list(folder / name)


@pytest.mark.parametrize(
    "text",
    [
        'prompt,subclasses,seed,cron\n"a dog, old",a pug; a husky,3,\n=馬,,,"0 2 * * 1,3"\n',
        '\ufeffPrompt;Subclasses;SEED;Cron\r\na dog, old;"a pug;a husky";3;\r\n;;;\r\n=馬;;;0 2 * * 1,3\r\n',
        'sep=;\r"cron";"Notes";"prompt";seed;subclasses\r;nice;a dog, old;3.0;a pug, a husky\r0 2 * * 1,3;;=馬\r',
        "Overnight prompts\t\t\n\t\t\n\t Prompt \tsubclasses\tseed\tcron\t\n"
        "\ta dog, old\ta pug|a husky\t3\n\n\t=馬\t\t\t0 2 * * 1,3\t",
        'Batch 7,,,\n\nprompt, subclasses, seed, cron\n"a dog, old", "a pug\na husky", 3\n=馬, , , "0 2 * * 1,3"',
    ],
)
@pytest.mark.parametrize("name", ["list.CSV", "list.txt"])
def test_a_table_in_any_ordinary_form(tmp_path, text, name):
    assert read(tmp_path, text, name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '\ufeff a dog, old \r\n\r\n"Ed"; the horse'),
        ("a.txt", '\nPrompt\na dog, old\n"""Ed""; the horse"\n'),
        ("a.csv", 'My list\nprompt\n"a dog, old"\n""\n"""Ed""; the horse"\n'),
    ],
)
def test_one_prompt_a_line(tmp_path, name, text):
    assert [entry.prompt for entry in read(tmp_path, text, name)] == ["a dog, old", '"Ed"; the horse']


def test_a_list_pasted_from_a_chat_loses_its_fence_comments_and_bullets(tmp_path):
    (text := tmp_path / "a.txt").write_text("```text\n# farm\n- a horse\n2. 3 pigs\n#1 dad\n```\n", encoding="utf-8")
    (table := tmp_path / "a.csv").write_text("```csv\nprompt,seed\na horse,1\n```\n", encoding="utf-8")
    assert [entry.prompt for entry in read_prompt_list(text)] == ["a horse", "3 pigs", "#1 dad"]
    assert [(entry.prompt, entry.seed) for entry in read_prompt_list(table)] == [("a horse", 1)]


def test_a_prompt_that_holds_the_word_prompt_is_no_header(tmp_path):
    lines = ["a horse", "a waiter, prompt, polite", "prompt"]
    assert [entry.prompt for entry in read(tmp_path, "\n".join(lines), "a.txt")] == lines


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ,;\t"\n$<=/é', min_size=1).filter(lambda x: x == x.strip()), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_writes_comes_back(tmp_path, prompts, separator):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("seed", "prompt"), *enumerate(prompts)])
    assert [(entry.seed, entry.prompt) for entry in read_prompt_list(tmp_path / "a.csv")] == list(enumerate(prompts))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a horse\na dog\n", "no column headed 'prompt'"),
        ("prompt\n\n", "has 0 prompts"),
        ("prompt\n" + "a\n" * 10_001, "from 1 to 10,000"),
        ("prompt,seed\na dog, old,3\n", "line 2: it has more cells"),
        ("prompt,seed,\na dog,3,4\n", "line 2: it has more cells"),
        ("title\nprompt,seed\n,3\n", "line 3: it has no prompt"),
        ("prompt,seed\na dog,-1\n", "seed cannot be '-1'"),
        ("prompt,cron\na dog,nightly\n", "cron cannot be 'nightly': it is not a schedule"),
        ("prompt,subclass\na dog,a pug\n", "Did you mean 'subclasses'"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ('prompt\n"a dog\na horse\n', "unexpected end of data"),
    ],
    ids=range(11),
)
def test_what_is_unclear_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_another_encoding_is_refused_with_the_cure(tmp_path):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read(tmp_path, "prompt\né\n", encoding="utf-16")
