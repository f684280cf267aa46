"""C Darknet's own command line: the table of its commands, and how their words are parsed.

C takes positional arguments, with single-dash flags anywhere among them. The commands run the same functions as ours.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import click

from ..base.errors import warn
from ..base.machine import has_cuda
from ..engines.spec import InferenceOptions
from ..formats.keys import suggest
from .help import Command

# The type of each flag's value, or None if it takes none.
_VALUES: dict[str, Callable[[str], object] | None] = {
    **dict.fromkeys(("thresh", "iou_thresh", "hier"), float),
    **dict.fromkeys(
        ("points", "i", "c", "t", "num_of_clusters", "width", "height", "time_limit_sec", "mAP_epochs"), int
    ),
    **dict.fromkeys(("mjpeg_port", "json_port"), int),
    **dict.fromkeys(("out", "out_filename", "prefix", "gpus", "chart", "json_file_output", "host"), str),
    **dict.fromkeys(("ext_output", "dont_show", "save_labels", "letter_box", "map", "topk", "clear", "nogpu"), None),
    **dict.fromkeys(("show_imgs", "dontdraw_bbox"), None),
}
# These are not supported, but they cannot change a result, so they give only a warning.
_HARMLESS: dict[str, Callable[[str], object] | None] = {
    **dict.fromkeys(("avgframes", "s", "fps"), str),
    **dict.fromkeys(("show", "benchmark", "benchmark_layers", "cuda_debug_sync", "dontuse_opencv", "fullscreen"), None),
}
_REFUSED = ("http_post_host",)
_EVERYWHERE = ("i", "gpus", "nogpu", "dont_show")


class Flags(dict[str, Any]):
    """The flags of a command line, by their names without the dash. One that takes no value holds True."""

    @property
    def gpus(self) -> list[int]:
        """The GPUs that -gpus or -i asks for. Without CUDA that is only a warning, as a CPU build of C ignores them."""
        try:
            asked = [int(index) for index in str(self.get("gpus", self.get("i", ""))).split(",") if index]
        except ValueError:
            raise click.UsageError(f"-gpus takes numbers such as 0,1, not {self.get('gpus')!r}") from None
        if "nogpu" in self or not asked or asked[0] < 0:
            return []
        if has_cuda():
            return asked
        warn("there is no CUDA device, so -i and -gpus have no effect")
        return []

    @property
    def device(self) -> str | None:
        """The device that the flags choose, or None to leave the choice open."""
        if "nogpu" in self or self.get("i", 0) < 0:
            return "cpu"
        gpus = self.gpus
        return f"cuda:{gpus[0]}" if gpus else None

    @property
    def inference(self) -> InferenceOptions:
        return InferenceOptions(device=self.device, pixels="darknet", letterbox=self.get("letter_box"))


def is_c_flag(word: str) -> bool:
    return word[1:] in (*_VALUES, *_HARMLESS, *_REFUSED) and word.startswith("-")


def parse(words: Sequence[str], used: Iterable[str], mistyped: str) -> tuple[list[str], Flags]:
    """Take C's flags out of the words, and give the other words and those flags. Of a repeated flag, the first counts.

    `used` names the flags that have an effect on this command, and C's other flags give a warning. Another word is an
    error if it matches the pattern `mistyped`.
    """
    positions = []
    flags = Flags()
    remaining = (word.removesuffix("\r") for word in words)  # from a script with Windows line ends
    for word in remaining:
        name = word[1:]
        if not is_c_flag(word):
            if re.fullmatch(mistyped, word):
                raise click.UsageError(f"there is no flag {word}{suggest(name, _VALUES)}")
            positions.append(word)
            continue
        if name in _REFUSED:
            raise click.UsageError(f"{word} is not supported; use -json_port, or `darknet-py serve`")
        value: object = True
        if kind := (_VALUES | _HARMLESS)[name]:
            try:
                value = kind(next(remaining))
            except (StopIteration, ValueError):
                raise click.UsageError(f"{word} needs a {'value' if kind is str else 'number'} after it") from None
        if name in (*used, *_EVERYWHERE):
            flags.setdefault(name, value)
        elif name in _HARMLESS:
            warn(f"{word} is not supported, and changes no result")
        else:
            warn(f"{word} has no effect on this command")
    return positions, flags


class _Verb(NamedTuple):
    """One of C's subcommands, such as `test` in `darknet detector test`."""

    function: str  # named, since its module imports OpenCV. It takes the `Flags`, and then each positional argument
    positions: str  # the positional arguments as the help shows them, with optional ones in brackets
    flags: str = ""  # those that have an effect on it


_DETECTING = "thresh letter_box ext_output hier"
_VERBS = {
    "detector": {
        "test": _Verb("c_predicting.test", "DATA CFG WEIGHTS [PICTURE]", f"{_DETECTING} out save_labels"),
        "demo": _Verb(
            "c_predicting.demo",
            "DATA CFG WEIGHTS [VIDEO]",
            f"{_DETECTING} c prefix out_filename json_file_output time_limit_sec dontdraw_bbox "
            "mjpeg_port json_port host",
        ),
        "train": _Verb("c_training.train", "DATA CFG [WEIGHTS]", "clear map iou_thresh mAP_epochs show_imgs"),
        "map": _Verb("c_training.map_", "DATA CFG WEIGHTS", "thresh iou_thresh points"),
        "valid": _Verb("c_training.valid", "DATA CFG WEIGHTS", "out"),
        "recall": _Verb("c_training.recall", "DATA CFG WEIGHTS"),
        "calc_anchors": _Verb("c_training.calc_anchors", "DATA [CFG]", "num_of_clusters width height"),
    },
    "classifier": {
        "predict": _Verb("c_predicting.predict", "DATA CFG WEIGHTS [PICTURE]", "t"),
        "train": _Verb("c_training.train_classifier", "DATA CFG [WEIGHTS]", "clear topk show_imgs"),
        "valid": _Verb("c_training.map_", "DATA CFG WEIGHTS"),
    },
    "yolo": {"test": _Verb("c_predicting.yolo_test", "CFG WEIGHTS [PICTURE]", "thresh")},
    "partial": {"": _Verb("c_training.partial", "CFG WEIGHTS OUT LAYERS")},
}
_HELP = {
    "detector": ("Test, train and score a detector.", "test obj.data my.cfg my.weights photo.jpg -dont_show"),
    "classifier": ("The same for a classifier.", "predict obj.data classifier.cfg classifier.weights photo.jpg"),
    "yolo": ("Test a YOLOv1 model.", "test my.cfg my.weights photo.jpg -dont_show"),
    "partial": ("Keep a model's first layers, as a backbone.", "my.cfg my.weights my.conv.3 3"),
}


class _CCommand(Command):
    """One of C's commands, such as `detector`. It parses its own arguments, since click's rules are not C's."""

    def __init__(self, name: str) -> None:
        self._verbs = _VERBS[name]
        lines = [
            " ".join([name, word, verb.positions, *(f"-{flag}" for flag in verb.flags.split())])
            for word, verb in self._verbs.items()
        ]
        summary, example = _HELP[name]
        super().__init__(name, short_help=summary, help="\b\n" + "\n".join(lines), examples=[example])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if set(args) & set(ctx.help_option_names):
            return super().parse_args(ctx, ["--help"])
        ctx.meta["c_words"] = args
        return []

    def invoke(self, ctx: click.Context) -> None:
        words = ctx.meta["c_words"]
        name = next((word for word in words if word in self._verbs), "")
        if (verb := self._verbs.get(name)) is None:
            raise click.UsageError(f"of C's `{self.name}` commands, darknet-py has {', '.join(self._verbs)}", ctx)
        positions, flags = parse(words, verb.flags.split(), mistyped="-.*")
        arguments = positions[1:] if name else positions  # `partial` has no verb to drop
        most = len(verb.positions.split())
        least = most - verb.positions.count("[")
        if not least <= len(arguments) <= most:
            raise click.UsageError(f"expected {self.name} {name} {verb.positions}", ctx)
        module, function = verb.function.split(".")
        getattr(import_module(f".{module}", __package__), function)(flags, *arguments)


class WithCFlags(Command):
    """`detect`, which also takes C's spellings of its flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {"thresh": "--thresh", "out": "--json", "hier": "--hier"}
        others, given = parse(args, [*valued, "letter_box", "ext_output", "save_labels"], mistyped="-[a-z_]{2,}")
        if "save_labels" in given:
            raise click.UsageError("-save_labels is for `darknet-py detector test`", ctx)
        ours = [f"{option}={given[flag]}" for flag, option in valued.items() if flag in given]
        if "letter_box" in given:
            ours.append("--letterbox")
        if device := given.device:
            ours.append(f"--device={device}")
        return super().parse_args(ctx, [*ours, *others])


def with_command_first(words: list[str]) -> list[str]:
    """Move the command in front of any flags, since C also takes `darknet -i 1 detector test ...`."""
    if words and is_c_flag(words[0]):
        for at, word in enumerate(words):
            if word in (*_VERBS, "detect"):
                return [word, *words[:at], *words[at + 1 :]]
    return words


COMMANDS = [_CCommand(name) for name in _VERBS]
