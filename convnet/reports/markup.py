"""Builds HTML and SVG so that every plain string is escaped."""

import html
from collections.abc import Iterable
from typing import TypeAlias

Content: TypeAlias = str | Iterable["Content"]
VOID_ELEMENTS = ("img", "link", "meta")


class Markup(str):
    """Marks a string as markup, which is not escaped again."""


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Returns an element. `class_` becomes `class`, and `aria_label` `aria-label`. An attribute of None is omitted."""
    start = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{start}>" if name in VOID_ELEMENTS else f"<{start}>{_joined(content)}</{name}>")


def note(sentence: str) -> Markup:
    return tag("p", sentence, class_="note")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return "".join(map(_joined, content))
