"""The docs' commands, settings and links are ones that exist."""

import re
import shlex
from pathlib import Path

import pytest

from podia import presets
from podia.cli import app
from podia.flows.cgnerf import CgNerfRecipe
from podia.flows.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name)


@PAGES
def test_each_command_parses_and_each_setting_exists(page):
    text = page.read_text(encoding="utf-8")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"^podia (.*)", block, re.MULTILINE):
            app.parse_args(shlex.split(line, comments=True), print_error=False, exit_on_error=False)
    known = {*presets._keys(Recipe), *presets._keys(CgNerfRecipe), "key"}
    assert set(re.findall(r"--set ([\w.]+)=", text)) <= known


@PAGES
def test_each_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
