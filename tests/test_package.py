"""What gets imported, and in which direction."""

import ast
import importlib.util
import re

from support import ROOT, python

import darknet_py as dn

# A module imports only from its own part of the package and from earlier ones.
ORDER = [
    "base", "formats", "sections", "model", "media", "reports", "data", "layers", "network", "native", "conversion",
    "engines", "predict", "serving", "evaluation", "training", "pruning", "verification", "compat", "darknet", "dnn",
    "cli", "__main__",
]  # fmt: skip


def test_imports_run_one_way():
    for path in (ROOT / "darknet_py").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        if parts[1] == "__init__":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for name in {f"{module}.{alias.name}".split(".")[1] for alias in node.names} - {"__version__"}:
                    assert ORDER.index(name) <= ORDER.index(parts[1]), f"{path} imports {name}"


def test_light_commands_import_neither_torch_nor_opencv(model):
    code = """
import sys
from darknet_py.cli.main import main
for arguments in (["--help"], ["detect", "--help"], ["info", *sys.argv[1:]], ["check", *sys.argv[1:]]):
    try:
        main(arguments)
    except SystemExit as exit:
        assert exit.code == 0
print({"torch", "cv2"} & set(sys.modules))
"""
    assert python(code, *model).stdout.endswith("set()\n")


def test_a_missing_libgl_gives_the_command_that_mends_it(model, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    result = python("from darknet_py.cli.main import main; main()", "detect", *model, "a.jpg")
    assert result.returncode == 1
    assert result.stderr.endswith("-m pip install --force-reinstall --no-deps opencv-python-headless\n")


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs" / "python.md").read_text()
    for name in dn.__all__:
        assert getattr(dn, name).__doc__
        assert name in manual


def private_names(tree):
    """Those with a leading underscore that a module defines: as functions, classes, variables or attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_module_reaches_into_anothers_underscores():
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "darknet_py").rglob("*.py")}
    own = {path: {name for name in private_names(tree) if re.match("_[^_]", name)} for path, tree in trees.items()}
    everyones, reached = set().union(*own.values()), []
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                reached += [f"{path.name}: {node.attr}"] * (node.attr in everyones - own[path])
            elif isinstance(node, ast.ImportFrom) and node.level:
                reached += [f"{path.name}: {alias.name}" for alias in node.names if re.match("_[^_]", alias.name)]
    assert reached == []


def test_every_module_says_what_it_is_for():
    paths = (ROOT / "darknet_py").rglob("*.py")
    assert [str(path) for path in paths if not ast.get_docstring(ast.parse(path.read_text()))] == []
