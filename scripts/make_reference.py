"""Write the parts of the manual that come from the code: the commands, the Python names, and the sections and keys.

Each is the end of its page, from a marker on.
"""

import dataclasses
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import darknet_py as dn
from darknet_py.cli.help import Command
from darknet_py.cli.main import JOBS, main
from darknet_py.formats.keys import Key, keys_of
from darknet_py.sections.net import NetOptions
from darknet_py.sections.registry import SECTIONS
from darknet_py.sections.spec import Spec

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARKER = "<!-- scripts/make_reference.py writes the rest of this page. -->"
MEANINGS = {
    "honoured": "It shapes the network or its results",
    "training": "Training honours it, and inference does not read it",
    "not trained": "The model runs, but `train` refuses any value other than the default",
    "refused": "Any value other than 0 is an error, because C's CPU and GPU disagree on it",
    "no effect": "C reads it, but it changes no result, or only that of a feature which `train` refuses",
}
INTRODUCTION = """\
These are all the sections and keys that a cfg may have. A value after a key is its default, which is C Darknet's. Any
other section is an error. Any other key gets a warning, since C ignores it too.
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


def sections() -> Iterable[str]:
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
    return lines


def as_markdown(text: str) -> str:
    """Text from the code, with what Markdown would take for its own escaped."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        part if part.startswith("`") else re.sub(r"[\[\]*_]", r"\\\g<0>", part).replace("<", "&lt;") for part in parts
    )


def commands() -> Iterator[str]:
    for job, of_job in JOBS.items():
        yield f"## {job}\n"
        for command in of_job:
            yield from command_help(command)


def command_help(command: Command) -> Iterator[str]:
    context = click.Context(command, click.Context(main, info_name="darknet-py"), command.name)
    text = inspect.cleandoc(command.help or "")
    usage = f"darknet-py {command.name} {' '.join(command.collect_usage_pieces(context))}"
    if text.startswith("\b"):  # one of C's, whose help is its usage
        usage = re.sub(r"(?m)^", "darknet-py ", text.strip("\b\n"))
        text = command.get_short_help_str(100)
    yield f"### {command.name}\n\n{as_markdown(text)}\n\n```text\n{usage}\n```\n"
    if command.epilog:
        yield f"{as_markdown(command.epilog)}.\n"
    yield "\n".join(["```sh", *command.examples, "```\n"])
    for heading, options in command.options_by_heading(context).items():
        yield f"| {heading} | |\n|---|---|"
        for spelling, meaning in options:
            yield f"| `{spelling.replace('|', '/')}` | {as_markdown(meaning)} |"
        yield ""


def python_names() -> Iterator[str]:
    yield "## Reference\n"
    for name in dn.__all__:
        thing = getattr(dn, name)
        if not inspect.ismodule(thing):  # the stand-ins have a page of their own
            yield f"### dn.{name}\n"
            yield from described(name, thing)


def described(name: str, thing: Any) -> Iterator[str]:
    if inspect.isfunction(thing) or name in ("Detector", "Classifier", "Dataset", "Detections"):  # which users call
        yield f"```text\n{signature(name, thing, limit=100)}\n```\n"
    yield f"{as_markdown(inspect.getdoc(thing) or '')}\n"
    if members := dict(members_of(thing)):
        yield "| Member | |\n|---|---|"
        yield from (f"| `{member}` | {as_markdown(' '.join(meaning.split()))} |" for member, meaning in members.items())
        yield ""


def members_of(kind: Any) -> Iterator[tuple[str, str]]:
    """The methods and properties that the guide on the same page names, which makes them public."""
    guide = (DOCS / "python.md").read_text(encoding="utf-8").partition(MARKER)[0]
    for base in getattr(kind, "__mro__", ())[::-1]:
        for name in vars(base) if base.__module__.startswith("darknet_py") else ():
            member = getattr(kind, name, None)
            if re.search(rf"[`.]{name}\b", guide) and not name.startswith("_") and getattr(member, "__doc__", None):
                if inspect.isfunction(member):
                    yield signature(name, member), member.__doc__ or ""
                elif isinstance(member, property):
                    yield name, member.__doc__ or ""


def signature(name: str, function: Any, limit: int = 1000) -> str:
    """Its arguments and their defaults, on lines of at most `limit` characters."""
    given = inspect.signature(function).parameters.values()
    public = [each.replace(annotation=each.empty) for each in given if not re.match("self$|_", each.name)]
    return "\n".join(textwrap.wrap(f"{name}{inspect.Signature(public)}", limit, subsequent_indent="    "))


PARTS: dict[str, Callable[[], Iterable[str]]] = {
    "commands.md": commands,
    "python.md": python_names,
    "files.md": sections,
}


def page(name: str) -> str:
    written = (DOCS / name).read_text(encoding="utf-8").partition(MARKER)[0].rstrip()
    return "\n".join([written, "", MARKER, "", *PARTS[name]()]).rstrip() + "\n"


if __name__ == "__main__":
    for name in PARTS:
        (DOCS / name).write_text(page(name), encoding="utf-8", newline="\n")
