"""The darknet-py command."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import click

from .. import __version__
from ..base.errors import DarknetError, on_the_command_line
from ..base.files import recording_inputs
from ..base.limits import explaining_lack_of_memory
from ..base.machine import allowed_cpus, explaining_a_slim_install
from . import console, detect, models, training
from .c_commands import COMMANDS, with_command_first
from .help import Command

_INTERRUPTED = 130  # the exit status that shells give for Ctrl-C
_ENDINGS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]  # Windows lacks the second

JOBS: dict[str, Sequence[Command]] = {
    "Run a model": [detect.detect, detect.serve, detect.classify, detect.demo],
    "Train one": [training.train, training.map_, training.init, training.anchors, training.prune],
    "Inspect and convert one": [
        models.info,
        models.check,
        models.verify,
        models.bench,
        models.convert,
        models.download,
    ],
    "C Darknet's own commands, with its flags and output": COMMANDS,
}


class _Program(click.Group):
    """Runs every command, and turns a DarknetError, Ctrl-C, SIGTERM or SIGHUP into one line and an exit status."""

    def main(self, args: Sequence[str] | None = None, *more: Any, **keywords: Any) -> Any:
        with console.forgiving_streams(sys.argv[1:] if args is None else args):
            return super().main(args, *more, **keywords)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, with_command_first(args))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job, commands in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(100)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        # OpenCV and FFmpeg would print their own account of each failure that we report.
        os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        if allowed_cpus() < (os.cpu_count() or 1):  # torch does not see a container's quota
            os.environ.setdefault("OMP_NUM_THREADS", str(allowed_cpus()))
        # A signal that is ignored, as SIGHUP is under nohup, stays so.
        endings = [each for each in _ENDINGS if signal.getsignal(each) != signal.SIG_IGN]
        previous = {each: signal.signal(each, signal.default_int_handler) for each in endings}
        try:
            with (
                on_the_command_line(),
                console.showing_library_messages(),
                explaining_a_slim_install(),
                explaining_lack_of_memory("this command", "use a smaller size or batch"),
                recording_inputs(),
            ):
                return super().invoke(ctx)
        except DarknetError as error:
            console.note(f"error: {error}")
            ctx.exit(1)
        except KeyboardInterrupt:
            console.note("interrupted")
            ctx.exit(_INTERRUPTED)
        finally:
            for each, handler in previous.items():
                signal.signal(each, handler)


@click.group(
    cls=_Program,
    commands=[command for commands in JOBS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Start with `darknet-py detect yolov4-tiny photo.jpg`. Every command has --help, with examples.",
)
@click.version_option(__version__, prog_name="darknet-py")
def main() -> None:
    """Run, train and convert Darknet's .cfg and .weights files, with the same numbers as C Darknet."""
