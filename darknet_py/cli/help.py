"""How `--help` is laid out: options under headings, and examples at the end. And hints for Ultralytics' flags."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])

_ULTRALYTICS = {
    **dict.fromkeys(("conf", "conf-thres"), "--thresh"),
    **dict.fromkeys(("iou", "iou-thres"), "--nms"),
    **dict.fromkeys(("imgsz", "img", "img-size"), "--size"),
    "half": "--precision",
    "lr0": "--lr",
    "project": "--out",
    "save-txt": "--save-labels",
    "vid-stride": "--every",
}


class Command(click.Command):
    """Its `examples` are what follows `darknet-py` and its own name."""

    def __init__(self, *arguments: Any, examples: Sequence[str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = [f"darknet-py {self.name} {example}".strip() for example in examples]

    def options_by_heading(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        """Each option's spelling and its help."""
        groups: dict[str, list[tuple[str, str]]] = {}
        title = "Options"
        for parameter in self.params:
            title = getattr(parameter, "heading", title)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups.setdefault(title, []).append(record)
        return groups

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, records in self.options_by_heading(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_epilog(ctx, formatter)
        with formatter.section("Examples"):
            formatter.write_text("\n".join(["\b", *self.examples]))  # which click then leaves unwrapped

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            self._point_to_ours(error.option_name, ctx)
            raise
        for word in ctx.params.get("arguments") or ():  # conf=0.5 would pass for a source
            if "=" in word and not os.path.exists(word):
                self._point_to_ours(word.partition("=")[0], ctx)
        return rest

    def _point_to_ours(self, typed: str, ctx: click.Context) -> None:
        ours = _ULTRALYTICS.get(typed.lstrip("-").replace("_", "-"))
        if any(ours in parameter.opts for parameter in self.params):
            raise click.UsageError(f"{typed} is Ultralytics' name; here it is {ours}", ctx)


def command(*examples: str, **settings: Any) -> Callable[[Callable[..., Any]], Command]:
    """Like `click.command`, with examples."""
    return click.command(**{"cls": Command, "examples": examples, **settings})


def heading(title: str) -> Callable[[Function], Function]:
    """A decorator that begins a group in the help. The options below it belong to that, up to the next heading."""

    def decorate(function: Any) -> Any:
        function.__click_params__[-1].heading = title  # decorators run from the bottom up
        return function

    return decorate
