"""Build the wheel, install it outside the checkout with no torch, and run `demo` and `info` from there.

    scripts/run python scripts/check_wheel.py

Nothing is downloaded: the build tools and the dependencies are those of the Python that runs this script.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command: str | Path, cwd: Path, status: int = 0) -> str:
    """Run a command where PYTHONPATH cannot lead it to the checkout, and return what it printed."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["DARKNET_PY_CACHE"] = str(cwd / "cache")  # an empty one, so that the self-test runs too
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    if result.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stderr if status else result.stdout


def build_wheel(scratch: Path) -> Path:
    """Build an sdist from a copy of the sources, and the wheel from that, so that no earlier build can leak in."""
    source = scratch / "source"
    for folder in ("darknet_py", "cfg"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd=source)
    [sdist] = scratch.glob("*.tar.gz")
    run(*PIP, "wheel", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", sdist, cwd=scratch)
    [wheel] = scratch.glob("*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    """Require the wheel to hold every file of the package, every bundled cfg, and nothing else but its metadata."""
    files = (path.relative_to(ROOT) for path in (ROOT / "darknet_py").rglob("[!.]*") if path.is_file())
    expected = {path.as_posix() for path in files if "__pycache__" not in path.parts}
    expected |= {f"darknet_py/_cfg/{path.name}" for path in (ROOT / "cfg").glob("*.cfg")}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    if shipped != expected:
        sys.exit(f"The wheel lacks {sorted(expected - shipped)}, and should not hold {sorted(shipped - expected)}")


def install(wheel: Path, folder: Path) -> Path:
    """Make the slim install in a new environment, and return its folder of commands.

    Its libraries are links to this environment's. torch is not among them.
    """
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": str(folder), "platbase": str(folder)})
    run(*PIP, "--python", folder, "install", "--no-index", "--no-deps", wheel, cwd=folder)
    for name in re.findall(r"(?m)^[\w-]+", (ROOT / "requirements-slim.txt").read_text()):
        library = distribution(name.removesuffix("-headless"))
        for entry in {file.parts[0] for file in library.files or ()} - {"..", "__pycache__"}:
            Path(paths["purelib"], entry).symlink_to(str(library.locate_file(entry)))
    return Path(paths["scripts"])


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        wheel = build_wheel(scratch)
        check_contents(wheel)
        commands = install(wheel, scratch / "venv")
        imported = run(commands / "python", "-c", "import darknet_py; print(darknet_py.__file__)", cwd=scratch)
        if not Path(imported.strip()).is_relative_to(scratch / "venv"):
            sys.exit(f"Python imports {imported.strip()}, which is not from the wheel")
        print(run(commands / "darknet-py", "demo", cwd=scratch))
        run(commands / "darknet-py", "info", "yolov4-tiny", cwd=scratch)
        refusal = run(commands / "darknet-py", "bench", "yolov4-tiny", cwd=scratch, status=1)
        if not re.fullmatch("error: this needs torch.*\n", refusal):
            sys.exit(f"Without torch, bench should say so in one line, but it printed:\n{refusal}")
        print(f"{wheel.name} is complete, and runs outside the checkout with no torch")


if __name__ == "__main__":
    main()
