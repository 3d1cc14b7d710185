"""Fills the HTML templates. A page is one file, and may load nothing."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from nnrepro.core.text import counted, printable

TEMPLATES = Path(__file__).with_name("templates")
_MARK = '<meta name="generator" content="nnrepro">'


def _cleaned(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render(template: str, script_file: str | None = None, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_cleaned,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["counted"] = counted
    script = (TEMPLATES / script_file).read_text(encoding="utf-8") if script_file else ""
    # A second line of defence: the browser runs this one script, whatever else got into the page.
    allowed = f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}" if script else "none"
    page = environment.get_template(template)
    return page.render(mark=Markup(_MARK), script=Markup(script), allowed_script=allowed, **values)


def is_page(text: str) -> bool:
    """Return whether `text` is a page that `render` made."""
    return _MARK in text[:200]
