"""Options that several commands share."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..base.file_kinds import MODEL_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES
from ..base.files import as_path, files_matching, suffix_of
from ..base.flags import Flag, flags_of, read_size
from ..base.process_group import ProcessGroup
from ..base.types import PRECISIONS
from ..engines.choice import ENGINES
from ..engines.spec import AUTO
from ..formats.data import as_url
from ..model.catalogue import files_in, is_name
from ..model.model import is_onnx, is_safetensors
from .help import heading

Command = TypeVar("Command", bound=Callable[..., Any])

_ONE_ARGUMENT = "A training's folder, or a published model's name such as yolov4-tiny, may stand for CFG WEIGHTS."


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Join several decorators into one, as if they were written above each other in this order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def declared_by(options: type[Any], **replaced: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """The flags that the fields of this dataclass declare, in their order. Some may be `replaced` by other options."""
    decorators = []
    for name, flag in flags_of(options).items():
        decorators += [heading(flag.heading)] if flag.heading else []
        decorators.append(replaced.get(name) or _option(name, flag, getattr(options, name)))
    return together(*decorators)


def _option(name: str, flag: Flag, default: object) -> Callable[[Any], Any]:
    spelling = "--" + name.replace("_", "-")
    if default is False:
        return click.option(spelling, is_flag=True, help=flag.help)
    parse: Any = flag.parse
    if flag.least is not None:
        parse = click.IntRange(min=flag.least)
    elif flag.is_fraction:
        parse = FRACTION
    elif flag.choices:
        parse = click.Choice(flag.choices)
    shown: dict[str, Any] = {} if default is None or flag.repeats else {"default": parse(default), "show_default": True}
    return click.option(spelling, type=parse, multiple=flag.repeats, metavar=flag.metavar, help=flag.help, **shown)


def _one_of(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}."


FRACTION = click.FloatRange(0, 1)

size = click.option("--size", type=read_size, metavar="WxH", help="The input size, in place of the cfg's.")
device = click.option("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps.  [default: a GPU if there is one]")
names = click.option("--names", metavar="FILE", help="The class names: a .names, .data or data.yaml file, coco or voc.")
json = click.option("--json", "json_file", metavar="FILE", help="Write the results as JSON; - is stdout.")
report = click.option("--report", metavar="FILE.html", help="Write a page with charts and pictures.")
force = click.option("--force", is_flag=True, help="Replace files that would otherwise be kept.")
letterbox = click.option("--letterbox/--no-letterbox", default=None, help="Keep the aspect ratio with grey borders.")
calibrate = click.option("--calibrate", metavar="SOURCE", help="For int8: pictures like those that the model will see.")
pixels = click.option(
    "--pixels",
    type=click.Choice(["auto", "darknet"]),
    default="auto",
    show_default=True,
    help="darknet reads even a 12-bit, thermal or transparent picture as C does, which leaves it nearly blank.",
)
inference = together(
    heading("Running the model"),
    device,
    size,
    click.option("--engine", metavar="NAME", default=AUTO, show_default=True, help=_one_of([AUTO, *ENGINES])),
    click.option("--precision", metavar="NAME", default="fp32", show_default=True, help=_one_of(list(PRECISIONS))),
    calibrate,
    letterbox,
)


def model_then(
    metavar: str, name: str | None, least: int = 0, most: int | None = None, *, needs_weights: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the arguments CFG WEIGHTS, or one that stands for both, and then its own.

    The command receives `cfg` and `weights`, and from `least` to `most` further arguments as a tuple under `name`.
    `metavar` stands for those in the usage line.
    """
    usage = f"CFG {'WEIGHTS' if needs_weights else '[WEIGHTS]'} {metavar}".strip()

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def split(*context: Any, arguments: tuple[str, ...], **settings: Any) -> None:
            model, *following = arguments
            if is_safetensors(model) or is_onnx(model):
                has_weights = False
            elif is_name(model) or os.path.isdir(as_path(model)):
                # Whatever might be mistyped weights counts as weights, so that it never runs another model.
                has_weights = len(following) > least and not _is_source(following[0])
                if name == "sources" and following and suffix_of(following[0]) == ".weights":  # no source was given
                    has_weights = True
            else:
                has_weights = needs_weights or bool(following)
            taken = 2 if has_weights else 1
            count = len(arguments) - taken
            if count < least or (most is not None and count > most):
                raise click.UsageError(f"expected {usage}")
            rest = {name: arguments[taken:]} if name else {}
            command(*context, cfg=model, weights=following[0] if has_weights else None, **rest, **settings)

        split.__doc__ = f"{inspect.getdoc(command)}\n\n{_ONE_ARGUMENT}"
        return click.argument("arguments", nargs=-1, required=True, metavar=usage)(split)

    return decorate


def _is_source(argument: str) -> bool:
    """Whether it surely names pictures, a video, a list of them, a camera or a stream."""
    path = as_path(argument)
    media = PICTURE_SUFFIXES | VIDEO_SUFFIXES
    if suffix_of(path) in {*media, ".txt"}:
        return True
    if as_url(argument):
        return suffix_of(argument.partition("?")[0]) not in MODEL_SUFFIXES
    if os.path.exists(path):
        return path.is_char_device() or (path.is_dir() and not files_in(path, ".weights"))
    is_camera = re.fullmatch("[0-9]{1,3}", argument) is not None
    return is_camera or any(suffix_of(file) in media for file in files_matching(path))


model_and_sources = model_then("SOURCE...", "sources", least=1)


def device_of_this_process(group: ProcessGroup, named: str | None, engine: str) -> str | None:
    """What `--device` means under torchrun: on a machine with several GPUs, each process takes its own."""
    spec = ENGINES.get(engine)
    can_use_cuda = engine == AUTO or (spec is not None and "cuda" in spec.devices)
    if group.world_size == 1 or not can_use_cuda:
        return named
    from ..network.devices import device_of_this_rank

    return str(device_of_this_rank(named))
