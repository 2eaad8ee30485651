"""HTML in which a plain string is always text."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence

from evbus._core.text import printable


class Html(str):
    """Markup made here. Any other string is escaped on its way into the page."""


def join(children: Iterable[str]) -> Html:
    return Html("".join(c if isinstance(c, Html) else html.escape(printable(c)) for c in children))


def tag(element: str, /, *children: str, **attributes: str) -> Html:
    """`element` is a name and its classes, such as `div.card.verdict`."""
    name, *classes = element.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    given = "".join(f' {key.replace("_", "-")}="{join([v])}"' for key, v in attributes.items())
    end = "" if name == "input" else f"</{name}>"
    return Html(f"<{name}{given}>{join(children)}{end}")


def table(kind: str, rows: Iterable[Sequence[Html]], heads: Sequence[str] = ()) -> Html:
    head = tag("thead", tag("tr", *(tag("th", each) for each in heads))) if heads else ""
    body = tag("tbody", *(tag("tr", *cells) for cells in rows))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def sortable(kind: str, heads: Iterable[Html], rows: Iterable[Html]) -> Html:
    """A table that the reader can sort. `heads` come from `head`, and `rows` are `tr` elements."""
    parts = tag("thead", tag("tr", *heads)), tag("tbody", *rows)
    return tag("div.scroll", tag(f"table.sortable.{kind}", *parts), tabindex="0")


def head(element: str, *title: str, before: str = "", first: str | None = None) -> Html:
    """The first click sorts from the lowest, or from the highest if `first` is `max`."""
    return tag(element, before, tag("button", *title), data_first=first or "min", scope="col")


def cell(element: str, value: float | None, *children: str) -> Html:
    """It sorts by `value`, and comes last if that is None or not finite."""
    is_ordered = value is not None and math.isfinite(value)
    return tag(element, *children, data_sort=repr(value) if is_ordered else "")
