"""The application's imports run in one direction, and its slow dependencies are imported lazily."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import sinbasis

PACKAGE_DIRECTORY = Path(sinbasis.__file__).parent
# These import their own submodules lazily, to dispatch to them.
DISPATCH_MODULES = {"sinbasis", "sinbasis.tasks"}
# The top-level modules that each of these may import, besides itself and `sinbasis/__init__.py`.
ALLOWED_IMPORTS = {
    "config": set(),
    "utils": set(),
    "models": {"utils"},
    "streaking": set(),
    "data": {"config", "streaking", "utils"},
    "tasks": {"config", "data", "models", "streaking", "utils"},
    "migrations": {"config", "streaking"},
    "runs": {"config", "data", "migrations", "tasks", "utils"},
    "training": {"config", "runs", "utils"},
    "commands": {"config", "data", "runs", "tasks", "training", "utils"},
}


def list_imported_names(node, package_name):
    """Return the absolute dotted names that an AST node imports, which may end in an attribute."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
        return [f"{module_name}.{alias.name}" for alias in node.names]
    return []


def build_import_graph(package_directory):
    """Map each module to the modules of its package that it imports anywhere, inside functions too."""
    paths = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in package_directory.rglob("*.py")
    }
    graph = {}
    for module_name, path in paths.items():
        package_name = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
        tree = ast.parse(path.read_text("utf-8"))
        # A dispatch module's lazy imports are those below its top level.
        nodes = tree.body if module_name in DISPATCH_MODULES else ast.walk(tree)
        names = {name for node in nodes for name in list_imported_names(node, package_name)}
        imported_modules = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module_name] = imported_modules & paths.keys()
    return graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_import_graph_has_no_cycle():
    assert find_cycle(build_import_graph(PACKAGE_DIRECTORY)) is None


def test_import_graph_with_function_level_import_reveals_cycle(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "first.py").write_text("from . import second")
    (tmp_path / "package" / "second.py").write_text("def load_value():\n    from package.first import value")
    assert set(find_cycle(build_import_graph(tmp_path / "package"))) == {"package.first", "package.second"}


@pytest.mark.parametrize("layer", ALLOWED_IMPORTS)
def test_layer_imports_only_lower_layers(layer):
    """This also rejects a cycle through `tasks.get_task`, whose lazy imports the graph omits."""
    allowed_layers = ALLOWED_IMPORTS[layer] | {layer}
    violations = {
        (importer, imported)
        for importer, imported_modules in build_import_graph(PACKAGE_DIRECTORY).items()
        if importer.split(".")[:2] == ["sinbasis", layer]
        for imported in imported_modules - {"sinbasis"}
        if imported.split(".")[1] not in allowed_layers
    }
    assert not violations


@pytest.mark.parametrize(
    ("run_name", "required_packages", "unexpected_packages"),
    [
        ("sin-cnn", ["safetensors"], ["lightning", "torchmetrics", "matplotlib", "monai", "onnxruntime"]),
        ("sonicnet", ["safetensors", "monai", "nibabel"], ["lightning"]),
    ],
    ids=["supervised", "segmentation"],
)
@pytest.mark.slow
def test_load_imports_no_training_dependencies(run_name, required_packages, unexpected_packages):
    if not all(map(importlib.util.find_spec, required_packages)):
        pytest.skip(f"needs {', '.join(required_packages)}")
    script = "import sys, sinbasis.runs; sinbasis.runs.load(sys.argv[1]); print(*sys.modules)"
    run_directory = Path(__file__).parent / "format-2" / run_name
    imported_modules = subprocess.check_output(
        [sys.executable, "-c", script, run_directory], text=True
    ).split()
    assert not set(unexpected_packages) & set(imported_modules)
