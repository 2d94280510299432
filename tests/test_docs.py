"""The documentation is correct: examples run, commands parse, links resolve and tables are current."""

import doctest
import importlib
import inspect
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from docs.build_reference import PUBLIC_NAMES
from sinbasis import cli, config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Uppercase names are constants, which have no docstring.
PUBLIC_OBJECT_PATHS = [
    f"{module_name}:{name}"
    for module_name, names in PUBLIC_NAMES.items()
    for name in names
    if not name.isupper()
]
# The modules of the train, export, medical and timm extras, which `make test-oldest` does not install.
OPTIONAL_MODULES = {
    "av", "filelock", "h5py", "imagecodecs", "lightning", "monai", "natsort", "nibabel", "onnx",
    "onnxruntime", "onnxscript", "safetensors", "scipy", "soundfile", "soxr", "tifffile", "timm",
    "torchmetrics", "yaml",
}  # fmt: skip


def find_code_blocks(language):
    """Return the fenced blocks of `language` in all pages, with continuation lines joined."""
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    return re.findall(f"(?s)```{language}\n(.*?)```", text)


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def skip_if_extra_is_missing(error):
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in OPTIONAL_MODULES:
        pytest.skip(f"needs {error.name}")


def import_public_object(path):
    module_name, name = path.split(":")
    try:
        return getattr(importlib.import_module(module_name), name)
    except ModuleNotFoundError as error:
        skip_if_extra_is_missing(error)
        raise


class ExtraAwareRunner(doctest.DocTestRunner):
    """Skips the test if an example imports a module of an extra that is not installed."""

    def report_unexpected_exception(self, out, test, example, exc_info):
        _, error, _ = exc_info
        skip_if_extra_is_missing(error)
        super().report_unexpected_exception(out, test, example, exc_info)


PYTHON_EXAMPLES = find_code_blocks("python")
COMMANDS = re.findall(r"(?m)(?:^|-m )sinbasis (.*)", "".join(find_code_blocks("sh")))


@pytest.mark.parametrize("source", PYTHON_EXAMPLES, ids=range(len(PYTHON_EXAMPLES)))
def test_python_example_runs(source, tmp_path, monkeypatch):
    if "sinbasis.train" in source:
        pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    exec(source, {})


@pytest.mark.parametrize("command", COMMANDS)
def test_shell_command_has_valid_options(command):
    options = vars(cli._build_parser().parse_args(shlex.split(command, comments=True)))
    if options["command"] is cli._run_train and not options["resume"]:
        config.Config.from_options({name: options[name] for name in config.FIELDS})


@pytest.mark.parametrize("text", find_code_blocks("yaml"))
def test_yaml_example_has_valid_options(text, tmp_path):
    pytest.importorskip("yaml")
    path = tmp_path / "options.yaml"
    path.write_text(text, "utf-8")
    if re.search(r"(?m)^model:", text):
        config.Config.from_options(config.read_options(path) | {"out": "run"})
    else:  # an experiment file
        shutil.copy(ROOT / "docs/streaking/spectrum.csv", tmp_path)
        assert not import_public_object("sinbasis.data.experiment_file:load_experiment")(str(path)).is_default


def test_retrieve_pulse_docstring_example_passes():
    pytest.importorskip("scipy")
    failure_count, example_count = doctest.testmod(importlib.import_module("sinbasis.streaking.retrieval"))
    assert failure_count == 0 < example_count


def test_streaking_tutorial_shows_its_experiment_file():
    assert (ROOT / "docs/streaking/experiment.yaml").read_text("utf-8") in find_code_blocks("yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files_and_anchors(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        assert target.exists(), f"{page.name} links to {link}, which does not exist"
        if url.fragment:
            assert url.fragment in find_anchors(target), f"{page.name} links to {link}, which is no heading"


def test_generated_tables_match_committed_results():
    pytest.importorskip("scipy")
    from bench import tables

    for page in tables.PAGES:
        assert page.read_text("utf-8") == tables.render_page(page), "run python -m bench.tables"


@pytest.mark.parametrize("path", PUBLIC_OBJECT_PATHS)
def test_public_docstring_has_example(path):
    docstring = import_public_object(path).__doc__ or ""
    assert doctest.DocTestParser().get_examples(docstring), f"the docstring of {path} has no doctest example"


@pytest.mark.parametrize("path", PUBLIC_OBJECT_PATHS)
def test_public_docstring_examples_pass(path, tmp_path, monkeypatch):
    public_object = import_public_object(path)
    monkeypatch.chdir(tmp_path)
    # A class includes the methods that it inherits from this project's internal base classes.
    owners = inspect.getmro(public_object) if inspect.isclass(public_object) else [public_object]
    runner, output = ExtraAwareRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for owner in owners:
        if owner.__module__.startswith("sinbasis"):
            for test in doctest.DocTestFinder().find(owner):
                runner.run(test, out=output.append)
    assert not runner.failures, "".join(output)
