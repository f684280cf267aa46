"""Write the .cfg file of every model that the package `architectures` describes."""

import argparse
from pathlib import Path

from architectures.models import MODELS

REPOSITORY_CFG_DIRECTORY = Path(__file__).resolve().parent.parent / "cfg"


def write_cfgs(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, build in MODELS.items():
        (directory / f"{name}.cfg").write_text(build().render(), encoding="ascii", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default=REPOSITORY_CFG_DIRECTORY,
        metavar="DIR",
        help="where to write the files (default: the repository's cfg/)",
    )
    write_cfgs(parser.parse_args().directory)


if __name__ == "__main__":
    main()
