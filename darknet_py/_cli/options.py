"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def read_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise ValueError(f"{text!r} is not a size such as 608x352")
    return int(match[1]), int(match[2] or match[1])


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


FRACTION = click.FloatRange(0, 1)

size = click.option("--size", type=read_size, metavar="WxH", help="The input size, in place of the cfg's.")
device = click.option("--device", help="cpu, cuda, cuda:N or mps.  [default: a GPU if there is one]")
names = click.option("--names", metavar="FILE", help="A .names or .data file with the class names.")
json = click.option("--json", "json_file", metavar="FILE", help="Write the results as JSON; - is stdout.")
inference = together(
    device,
    size,
    click.option("--engine", default="auto", show_default=True, help="auto or torch."),
    click.option("--precision", default="fp32", show_default=True, help="fp32."),
    click.option("--letterbox/--no-letterbox", default=None, help="Keep the aspect ratio with grey borders."),
)
model_and_sources = together(
    click.argument("cfg"),
    click.argument("weights"),
    click.argument("sources", nargs=-1, required=True, metavar="SOURCE..."),
)
