"""HTML pages that open offline. Whatever is put into one is escaped."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_PAGES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)


def inline(data: bytes, form: str = "png") -> str:
    """A picture as an address that holds it."""
    return f"data:image/{form};base64,{base64.b64encode(data).decode()}"


def write_page(template: str, path: Path, **values: Any) -> None:
    path.write_text(_PAGES.get_template(template).render(values), encoding="utf-8")
