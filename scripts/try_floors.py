"""Install the oldest release that setup.cfg allows of every dependency, and run a quick part of the tests on them.

    python scripts/try_floors.py [--venv FOLDER] [arguments for pytest]

Run it with the oldest Python that setup.cfg allows, since old releases have no wheels for new Pythons. It downloads
torch, which on Linux takes several GB. The environment is deleted afterwards, unless --venv names a folder for it.
"""

import argparse
import configparser
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Between them, these use every dependency.
QUICK_TESTS = [
    "tests/formats",
    "tests/media",
    "tests/model/test_download.py",
    "tests/cli/test_detect_command.py",
    "tests/conversion/test_muting.py",
    "tests/conversion/test_convert.py::test_a_dynamic_export_is_right_at_other_sizes",
    "tests/conversion/test_convert.py::test_one_safetensors_file_stands_for_both",
    "tests/engines/test_engines.py::test_lower_precisions_find_the_same_shapes",
    "tests/native",
    "tests/serving/test_serve.py",
    "tests/layers/test_layers.py::test_layers_match_c",
    "tests/training/test_updates.py",
    "tests/training/test_train.py::test_a_run_writes_cs_files",
]


def floors(setup_cfg: Path) -> list[str]:
    """Turn each `name>=1.2` of the package and its extras into a requirement for that very release."""
    setup = configparser.ConfigParser()
    setup.read(setup_cfg)
    lines = f"{setup['options']['install_requires']}{setup['options.extras_require']['all']}".splitlines()
    requirements = set()
    for line in filter(None, lines):
        name, floor = line.partition(";")[0].split(">=")
        release = ".".join([*floor.split("."), "0", "0"][:3])
        requirements.add(f"{name}=={release}.*")  # OpenCV's releases have a fourth number
    return sorted(requirements)


def install(folder: Path) -> Path:
    """Make an environment with the floors in it, and return its Python."""
    venv.create(folder, with_pip=True)
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    pip = [str(python), "-m", "pip", "install", "--quiet", "--no-cache-dir", "--prefer-binary"]
    # trackers needs NumPy 2, so it cannot be tried beside NumPy's floor.
    oldest = [floor for floor in floors(ROOT / "setup.cfg") if not floor.startswith("trackers")]
    subprocess.run([*pip, *oldest, "pytest", "pytest-xdist", "pandas", "--editable", str(ROOT)], check=True)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--venv", type=Path, help="keep the environment in this folder, or reuse the one there")
    options, for_pytest = parser.parse_known_args()
    print("Trying", *floors(ROOT / "setup.cfg"), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        python = install((options.venv or Path(scratch)).absolute())
        return subprocess.run([python, "-m", "pytest", *(for_pytest or QUICK_TESTS)], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
