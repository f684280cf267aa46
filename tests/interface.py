"""The public interface as lines of text, one fact to a line. Run this file to print those that are not listed yet."""

import configparser
import dataclasses
import inspect
import re
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import click
import torch

import darknet_py as dn
from darknet_py.cli import c_commands as c_flags
from darknet_py.compat.opencv_net import Layer
from darknet_py.layers.layer import DarknetNames

ROOT = Path(dn.__file__).parent.parent
LISTS = Path(__file__).parent / "released"

# Members that the package needs for itself. They are in no list and no doc, and may change.
INTERNAL = {"Network.graph", "Network.header", "Network.origin", "Network.mini_batch_index"}


def listed():
    return {line for path in LISTS.glob("*.txt") for line in path.read_text().splitlines()}


def offered():
    return {*python_names(), *commands(), *extras()} - INTERNAL


def python_names():
    demo = [ROOT / "darknet_py" / "_demo" / f"shapes.{suffix}" for suffix in ("cfg", "weights")]
    for name in dn.__all__:
        yield from described(name, getattr(dn, name))
    # No `__all__` names these, but public functions hand them out.
    yield from described("dnn.DetectionModel()", type(dn.dnn.DetectionModel(*map(str, demo))), is_made_by_users=False)
    yield from described("dnn.ClassificationModel()", dn.dnn.ClassificationModel, is_made_by_users=False)
    yield from described("dnn.Net.getLayer()", Layer, is_made_by_users=False)
    own = set(dir(dn.load(*demo, device="cpu"))) - set(dir(torch.nn.Module()))
    yield from {f"Network.{name}" for name in own if not name.startswith("_")}


def described(name, thing, is_made_by_users=True):
    yield name
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from described(f"{name}.{member}", getattr(thing, member))
    elif not getattr(thing, "__module__", "").startswith("darknet_py"):
        return
    elif inspect.isclass(thing):
        yield from members(name, thing, is_made_by_users)
    elif callable(thing):
        yield from arguments(name, thing)


def members(name, kind, is_made_by_users):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("darknet_py")]
    ours = [base for base in ours if base is not DarknetNames]  # which only overrides methods of torch's
    special = {"__call__", "__len__", "__getitem__", "__str__"}
    for member in {member for base in ours for member in vars(base)}:
        if member == "__init__" and is_made_by_users and inspect.isfunction(kind.__init__):
            yield from arguments(name, kind.__init__)
        elif member in special or not member.startswith("_"):
            yield f"{name}.{member}"
            found = getattr(kind, member)
            if inspect.isfunction(found) or inspect.ismethod(found):
                yield from arguments(f"{name}.{member}", found)
            elif isinstance(found, property) and found.fset:
                yield f"{name}.{member} can be set"


def arguments(name, function):
    """A keyword-only argument has no place, so that later ones may stand anywhere among them."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
        elif not each.name.startswith("_"):
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({'keyword' if each.kind is each.KEYWORD_ONLY else place}: {each.name}{default})"


def commands():
    [script] = entry_points(group="console_scripts", name="darknet-py")
    assert callable(script.load())
    program = import_module("darknet_py.cli.main").main
    yield from (f"C's flag -{flag}" for flag in c_flags._VALUES | c_flags._HARMLESS)
    for name, command in {"": program, **program.commands}.items():
        title = f"darknet-py {name}".strip()
        yield title
        for place, parameter in enumerate(command.params):
            yield from parameter_facts(title, place, parameter)
        if not command.params:  # one of C's, whose help has a line for each verb with its arguments and flags
            for line in command.help.splitlines()[1:]:
                usage, *flags = line.split(" -")
                yield from (" ".join(f"darknet-py {usage} {flag}".split()) for flag in ["", *(f"-{f}" for f in flags)])


def parameter_facts(title, place, parameter):
    if isinstance(parameter, click.Argument):
        yield f"{title} {parameter.metavar or f'argument {place}'}"
        return
    default = parameter.default if isinstance(parameter.default, str | int | float) else None
    for spelling in (*parameter.opts, *parameter.secondary_opts):
        yield f"{title} {spelling}" + ("" if parameter.is_flag else f" VALUE, by default {default}")


def extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    for extra, requirements in setup["options.extras_require"].items():
        yield f"extra [{extra}]"
        if extra != "dev":
            yield from (f"extra [{extra}] brings {name}" for name in re.findall(r"(?m)^[\w-]+", requirements))


if __name__ == "__main__":
    print(*sorted(offered() - listed()), sep="\n")
