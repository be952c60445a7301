"""Sphinx's settings. The reference is read from the installed jgs, with its `docs` extra."""

import inspect
import re
from typing import Any

project = "jgs"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
html_theme = "furo"
html_title = "jgs"
html_show_copyright = False

myst_heading_anchors = 3
# The generated pages of results begin with a heading of the second level.
suppress_warnings = ["myst.header"]

default_role = "literal"  # Docstrings mark code with single backticks.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
autodoc_default_options = {
    "undoc-members": True,
    "special-members": "__call__",
    "inherited-members": "Module",  # A layer shows what it inherits from jgs, but not from Flax.
}
napoleon_use_ivar = True


def _allow_plurals(app: Any, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """reStructuredText needs an escaped space between code and a letter, as in "`Graph`s"."""
    lines[:] = [re.sub(r"(`[\w.]+`)(?=\w)", r"\1\\ ", line) for line in lines]


def _constructor(app: Any, what: str, name: str, obj: Any, *_: Any) -> tuple[str, None] | None:
    """A class with private fields is not made by users, so it shows no arguments."""
    is_private = what == "class" and any(each[0] == "_" for each in inspect.signature(obj).parameters)
    return ("", None) if is_private else None


def _skip(app: Any, what: str, name: str, obj: Any, *_: Any) -> bool | None:
    """A class's docstring describes its fields, and its methods for pytrees are for JAX alone."""
    is_method = inspect.isfunction(obj) or isinstance(obj, property)
    is_field = not is_method or name.endswith("_init")
    return True if what == "class" and (is_field or name.startswith("tree_")) else None


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _allow_plurals)
    app.connect("autodoc-process-signature", _constructor)
    app.connect("autodoc-skip-member", _skip)
