"""What `detect` is asked to do with its sources and its results."""

import os
from dataclasses import dataclass

import click

from ..formats.data import as_url


@dataclass(frozen=True, kw_only=True)
class Request:
    """The fields are the command's options with the same names. Those that cannot go together are refused."""

    track: bool
    every: int
    latest: bool
    reconnect: bool
    quiet: bool
    out: str | None
    no_save: bool
    json_file: str | None
    jsonl: str | None
    csv: str | None
    save_labels: str | None
    label_format: str | None
    save_crops: str | None
    blur: tuple[str, ...]
    resume: bool
    shard: tuple[int, int] | None

    def __post_init__(self) -> None:
        reports = [name for name in (self.json_file, self.jsonl, self.csv) if name is not None]
        outputs = [name for name in (*reports, self.out, self.save_labels, self.save_crops) if name]
        refusals = {
            "an output is a file or a folder, and cannot be a URL": any(map(as_url, outputs)),
            "give --out or --no-save, not both": self.out is not None and self.no_save,
            "--json, --jsonl and --csv each need a file of their own": len(set(map(_place, reports))) < len(reports),
            "--label-format is for --save-labels": self.label_format and not self.save_labels,
            "--blur is for what is saved, and nothing is": self.blur and not self.saves_pixels,
            "--resume goes on from a --jsonl file, so name one": self.resume and self.jsonl in (None, "-"),
            "--resume cannot go on with a --json list; use --jsonl alone": self.resume and self.json_file is not None,
            "--resume cannot go on with --track, whose ids would start again": self.resume and self.track,
        }
        for message, applies in refusals.items():
            if applies:
                raise click.UsageError(message)

    @property
    def folder(self) -> str | None:
        """Where annotated pictures and video go."""
        return None if self.no_save else self.out or "predictions"

    @property
    def saves_pixels(self) -> bool:
        return bool(self.folder or self.save_crops or self.save_labels)

    @property
    def writes_files(self) -> bool:
        return self.saves_pixels or any(name not in (None, "-") for name in (self.jsonl, self.csv))

    @property
    def prints_results(self) -> bool:
        return not self.quiet and "-" not in (self.json_file, self.jsonl, self.csv)


def _place(name: str) -> str:
    return name if name == "-" else os.path.abspath(name)
