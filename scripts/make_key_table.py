"""Write docs/sections.md, the table of every cfg section and key, from the registry."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from darknet_py.formats.keys import Key, keys_of
from darknet_py.sections.net import NetOptions
from darknet_py.sections.registry import SECTIONS
from darknet_py.sections.spec import Spec

PAGE = Path(__file__).resolve().parent.parent / "docs" / "sections.md"
MEANINGS = {
    "honoured": "It shapes the network or its results",
    "training": "Training honours it, and inference does not read it",
    "not trained": "The model runs, but `train` refuses any value other than the default",
    "refused": "Any value other than 0 is an error, because C's CPU and GPU disagree on it",
    "no effect": "C reads it, but it changes no result, or only that of a feature which `train` refuses",
}
INTRODUCTION = """\
# Sections and keys

`scripts/make_key_table.py` writes this page from the code. A value after a key is its default, which is C's. Any other
section is an error, and any other key gets a warning, since C ignores it too.
"""


def status(key: Key, is_trainable: bool) -> str:
    if "refused" in key.markers:
        return "refused"
    if "inert" in key.markers or ("training" in key.markers and not is_trainable):
        return "no effect"
    if "not trained" in key.markers:
        return "not trained"
    return "training" if "training" in key.markers else "honoured"


def with_default(key: Key) -> str:
    if key.default in (None, (), dataclasses.MISSING):
        return f"`{key.name}`"
    return f"`{key.name}={int(key.default) if isinstance(key.default, bool) else key.default}`"


def rows(title: str, keys: Iterable[Key], is_trainable: bool = True) -> Iterator[str]:
    by_status = defaultdict(list)
    for key in keys:
        by_status[status(key, is_trainable)].append(with_default(key))
    if not by_status:
        yield f"| {title} | | |"
    for number, name in enumerate(name for name in MEANINGS if name in by_status):
        yield f"| {'' if number else title} | {name} | {', '.join(by_status[name])} |"


def bracketed(names: Iterable[str]) -> str:
    return ", ".join(f"`[{name}]`" for name in names)


def page() -> str:
    common = keys_of(Spec)
    lines = [INTRODUCTION, "| Status | Meaning |", "|---|---|"]
    lines += [f"| {name} | {meaning} |" for name, meaning in MEANINGS.items()]
    lines += ["", "| Section | Status | Keys |", "|---|---|---|"]
    lines += [*rows(bracketed(NetOptions.names), keys_of(NetOptions).values()), *rows("Any layer", common.values())]
    specs: list[Any] = sorted(SECTIONS, key=lambda spec: spec.names[0].lower())
    for spec in specs:
        own = [key for name, key in keys_of(spec).items() if name not in common]
        is_trainable = not spec(**{key.field: () for key in own if key.is_required}).why_untrainable()
        lines += rows(bracketed(spec.names) + ("" if is_trainable else ", inference only"), own, is_trainable)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
