"""Describing public names and signatures as text, for the tests that pin them."""

import inspect
import re
from pathlib import Path

_PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")
API_PAGE = re.sub(r"(?s)```.*?```", "", _PAGE)  # without its examples


def signature(function):
    """Names, kinds and defaults, without annotations."""
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def members(thing, leave_out=()):
    """An object's attributes by name, and its methods with their signatures."""
    return {
        name + (signature(member) if inspect.isroutine(member) else "")
        for name in public(thing) - set(leave_out)
        for member in [getattr(type(thing), name, None)]
    }
