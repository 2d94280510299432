"""The options of a training run. `Config` defines them once for the command line, YAML files and Python."""

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from . import InputError

MODELS = ["sin-cnn", "sin-vit", "sin-capsule", "sonic", "sonic-hybrid", "cnn", "vit", "capsule"]
MODELS += ["fourier-cnn", "fourier-vit", "fno", "siren", "sonic-resnet18", "sonic-resnet50"]
SEGMENTERS = ["sonicnet", "sonicnet-hybrid", "unet"]
SIMULATED_DATASETS = ["streaking", "fringes", "halligalli", "synthshape"]
FOLD_COUNT = 5


def format_flag(option_name: str) -> str:
    """Return the command-line spelling of an option: `--batch-size` for `batch_size`."""
    return f"--{option_name.replace('_', '-')}"


def make_integer_parser(minimum: int, maximum: int = 2**32 - 1) -> Callable[[Any], int]:
    """Return a parser of decimal integers from `minimum` to `maximum`, inclusive."""

    def parse_integer(value: Any) -> int:
        if not (str(value).isdecimal() and minimum <= int(value) <= maximum):
            raise InputError(f"must be an integer from {minimum} to {maximum}; got {value!r}")
        return int(value)

    return parse_integer


def _make_choice_parser(*choices: str) -> Callable[[Any], str]:
    def parse_choice(value: Any) -> str:
        if str(value).lower() not in choices:
            raise InputError(f"must be one of {', '.join(choices)}; got {value!r}")
        return str(value).lower()

    return parse_choice


def _parse_fraction(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < 1:
        raise InputError(f"must be a number in [0, 1); got {value!r}")
    return number


def parse_boolean(value: Any) -> bool:
    """Parse true, false, yes or no, in any case."""
    return _make_choice_parser("true", "false", "yes", "no")(value) in ("true", "yes")


def _parse_string(value: Any) -> str:
    if not isinstance(value, str | int | os.PathLike) or not str(value):
        raise InputError(f"must be a non-empty string; got {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _parse_path(value: Any) -> str:
    """Parse a path, with `~` expanded. A path object is made absolute, so it names no simulated dataset."""
    path = os.path.expanduser(_parse_string(value))
    return os.path.abspath(path) if isinstance(value, os.PathLike) else path


def _parse_group(value: Any) -> str:
    return "none" if _parse_string(value).lower() == "none" else _parse_string(value)


def _parse_model_name(value: Any) -> str:
    if _parse_string(value).startswith("timm:"):
        return value
    return _make_choice_parser(*MODELS, *SEGMENTERS, "timm:NAME")(value)


def _split_items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else str(value).split(",")


def _parse_names(value: Any) -> list[str]:
    return [_parse_string(name).strip() for name in _split_items(value)]


def _parse_size(value: Any) -> list[int]:
    if len(lengths := _split_items(value)) not in (1, 2, 3):
        raise InputError(f"must be one number, or one for each axis; got {value!r}")
    return [make_integer_parser(1, 16384)(str(length).strip()) for length in lengths]


def _parse_axis_range(value: Any) -> list[float] | str:
    if str(value).lower() == "none":
        return "none"
    try:
        bounds = [float(bound) for bound in _split_items(value)]
    except (TypeError, ValueError):
        bounds = []
    pairs = zip(bounds[::2], bounds[1::2], strict=False)
    if len(bounds) not in (2, 4) or not all(-math.inf < low < high < math.inf for low, high in pairs):
        raise InputError(f"must be LOW,HIGH for each axis, with LOW below HIGH, or none; got {value!r}")
    return bounds


def _parse_experiment(value: Any) -> str | dict[str, Any]:
    """Parse a path, or pass on a mapping. `data.experiment_file` validates the content of either."""
    return dict(value) if isinstance(value, Mapping) else _parse_path(value)


def _define_option(parse: Callable[[Any], Any], help_text: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help_text})


@dataclasses.dataclass(frozen=True)
class Config:
    """The training options. The task derives each option that is None from the data and the model.

    The field names are also keys of config.json.
    """

    model: str = _define_option(_parse_model_name, f"{', '.join(MODELS + SEGMENTERS)} or timm:NAME")
    data: str = _define_option(
        _parse_path, f"a directory, a CSV or array file, or one of {', '.join(SIMULATED_DATASETS)}"
    )
    out: str = _define_option(_parse_path, "the run directory, new or empty")
    epochs: int | None = _define_option(make_integer_parser(1), "by default, derived from the dataset")
    seed: int = _define_option(make_integer_parser(0), "seeds the split, the weights and the batches", 0)

    tunable: bool = _define_option(
        parse_boolean, "learn the sine's A, B and φ, or the Fourier features", False
    )
    basis: str = _define_option(_make_choice_parser("sin", "cos", "identity"), "sin, cos or identity", "sin")
    width: int | None = _define_option(make_integer_parser(1, 4096), "the channel count of the first block")
    depth: int | None = _define_option(make_integer_parser(1, 64), "the number of blocks, or of U-Net levels")
    boundary: str | None = _define_option(
        _make_choice_parser("circular", "zeros"), "the boundary condition of SONIC layers: circular or zeros"
    )
    deep_supervision: bool = _define_option(parse_boolean, "add a segmentation loss at coarser levels", False)

    label: str | None = _define_option(_parse_string, "the column of class labels")
    targets: Sequence[str] | None = _define_option(_parse_names, "comma-separated regression target columns")
    group: str | None = _define_option(
        _parse_group,
        "a column of group IDs, or none; a group stays in one split (default: a patient, subject or speaker "
        "column)",
    )
    key: str | None = _define_option(_parse_string, "the array to read from HDF5 and .npz files")
    frames: bool = _define_option(
        parse_boolean, "read each array, TIFF stack or directory of images as one video", False
    )
    channel_axis: str | None = _define_option(
        _make_choice_parser("first", "last"), "the channel axis of 3-D arrays: first or last"
    )
    axes: str | None = _define_option(
        _make_choice_parser("none", "row", "column", "both"),
        "which of a text matrix's first row and column hold coordinates: none, row, column or both",
    )
    skip_lines: int | None = _define_option(
        make_integer_parser(0), "the number of lines above the numbers in each text sample"
    )
    decimal: str | None = _define_option(
        _make_choice_parser("point", "comma"), "the decimal mark of text files: point or comma"
    )
    size: Sequence[int] | None = _define_option(
        _parse_size, "the input size, as SIZE or HEIGHT,WIDTH; for segmentation, the patch size"
    )
    axis_range: Sequence[float] | str | None = _define_option(
        _parse_axis_range,
        "the coordinates to keep, as LOW,HIGH for each axis; none resamples matrices by index",
    )
    sample_rate: int | None = _define_option(
        make_integer_parser(1, 768000), "audio samples or video frames per second; by default the median"
    )
    extrapolate: bool = _define_option(
        parse_boolean, "accept inputs whose values are far from the other training samples'", False
    )
    normalise: str | None = _define_option(
        _make_choice_parser("dataset", "sample"), "standardize the inputs by dataset or by sample"
    )
    samples: int | None = _define_option(make_integer_parser(10, 10**7), "the number of samples to simulate")
    experiment: str | Mapping[str, Any] | None = _define_option(
        _parse_experiment, "a YAML file that describes the experiment that --data streaking simulates"
    )
    test_fraction: float | None = _define_option(
        _parse_fraction, "the fraction held out for testing, if the data has no test split (default: 0.2)"
    )
    val_fraction: float | None = _define_option(
        _parse_fraction,
        "the fraction of the rest held out for validation, if the data has no validation split "
        "(default: 0.1, or 0 for segmentation)",
    )
    fold: int | None = _define_option(
        make_integer_parser(0, FOLD_COUNT - 1), f"the test fold for segmentation, from 0 to {FOLD_COUNT - 1}"
    )

    batch_size: int | None = _define_option(
        make_integer_parser(1), "per process; by default 64, or less for a small dataset"
    )
    lr: float | None = _define_option(_parse_fraction, "the peak learning rate")
    weight_decay: float = _define_option(_parse_fraction, "Adam's weight decay", 1e-5)
    balance: bool = _define_option(
        parse_boolean, "weight each class equally in the loss, however rare it is (default: yes)", True
    )
    patience: int = _define_option(
        make_integer_parser(1), "stop after this many epochs with no lower validation loss", 10
    )
    precision: str = _define_option(
        _make_choice_parser("float32", "bfloat16", "float16"), "float32, bfloat16 or float16", "float32"
    )
    compile: bool = _define_option(parse_boolean, "use torch.compile", False)
    device: str | None = _define_option(
        _make_choice_parser("cpu", "cuda"), "cpu or cuda; by default the GPU if there is one"
    )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Parse `options`, and raise `InputError` if one is missing, invalid or in conflict with another."""
        config = cls(**parse_options(options))
        for name in ("model", "data", "out"):
            if getattr(config, name) is None:
                raise InputError(f"--{name} is required")
        if config.label and config.targets:
            raise InputError("pass --label for classification or --targets for regression, not both")
        for name, prefixes in _MODEL_PREFIXES_BY_OPTION.items():
            if config._overrides_default(name) and not config.model.startswith(prefixes):
                raise InputError(
                    f"{format_flag(name)} is for the {' and '.join(prefixes)} models, not {config.model}"
                )
        if config.model in SEGMENTERS:
            if config.group not in (None, "none"):
                raise InputError(
                    "--group must be none for segmentation, whose dataset.json gives the patients"
                )
            for name in _SUPERVISED_ONLY_OPTIONS:
                if config._overrides_default(name):
                    raise InputError(f"{format_flag(name)} does not apply to segmentation")
        elif config.data == "synthshape" or Path(config.data, "imagesTr").is_dir():
            raise InputError(f"{config.data} has masks, so --model must be one of {', '.join(SEGMENTERS)}")
        elif len(config.size or ()) > 2:
            raise InputError(f"--size must be one number, or a height and a width, for {config.model}")
        return config

    def _overrides_default(self, option_name: str) -> bool:
        return getattr(self, option_name) != FIELDS[option_name].default

    def resolve_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return every option, with the value from `defaults` for each one that is None."""
        if self.model.startswith("sonic"):
            defaults = {"boundary": "zeros" if self.model == "sonic-hybrid" else "circular", **defaults}
        else:
            defaults = {**defaults, "boundary": None}
        return {name: defaults.get(name) if value is None else value for name, value in vars(self).items()}


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_MODEL_PREFIXES_BY_OPTION: dict[str, tuple[str, ...]] = {
    "basis": ("sin-",),
    "tunable": ("sin-", "fourier-"),
    "boundary": ("sonic",),
    "fold": ("sonicnet", "unet"),
    "deep_supervision": ("sonicnet", "unet"),
}
READ_OPTIONS = ("key", "channel_axis", "axes", "skip_lines", "decimal")  # describe the files, not the model
_SUPERVISED_ONLY_OPTIONS = [*READ_OPTIONS, "label", "targets", "frames", "normalise", "test_fraction"]
_SUPERVISED_ONLY_OPTIONS += ["axis_range", "sample_rate", "extrapolate", "balance", "experiment"]


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and convert the options that are not None. Names may use any case, and `-` for `_`."""
    parsed_options = {}
    for raw_name, value in options.items():
        name = str(raw_name).lower().replace("-", "_")
        if name not in FIELDS:
            (closest_name,) = difflib.get_close_matches(name, FIELDS, n=1, cutoff=0)
            raise InputError(f"unknown option {raw_name!r}; the closest match is {closest_name}")
        try:
            if value is not None:
                parsed_options[name] = FIELDS[name].metadata["parse"](value)
        except InputError as error:
            raise InputError(f"{format_flag(name)} {error}") from None
    return parsed_options


def check_read_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options`, or raise `InputError` if one is not in `READ_OPTIONS`."""
    if unknown_names := [name for name in options if name not in READ_OPTIONS]:
        raise InputError(
            f"unknown option {unknown_names[0]!r}; files are read with {', '.join(READ_OPTIONS)}"
        )
    return options


def read_yaml_mapping(path: Path, example_line: str) -> dict[str, Any]:
    """Read a YAML file whose root is a mapping. A value that is empty, `null` or `~` is None.

    Every other scalar is read as a string, so that `010` is not octal and a column named `no` is not a
    boolean. The error for another root quotes `example_line`. No error names `path`.
    """
    import yaml

    class UniqueKeyLoader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping = {}
            for node_pair in node.value:
                name, value = (self.construct_object(child, deep=True) for child in node_pair)
                if str(name) in mapping:
                    raise InputError(f"{name} is set twice")
                mapping[str(name)] = None if value in ("", "null", "~") else value
            return mapping

    try:
        content = yaml.load(Path(os.path.expanduser(path)).read_bytes(), UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise InputError(error) from None
    if not isinstance(content, dict):
        raise InputError(f"expected a mapping, with lines such as `{example_line}`")
    return content


def read_options(path: Path) -> dict[str, Any]:
    """Read and parse the options in a YAML file."""
    try:
        return parse_options(read_yaml_mapping(path, "model: sin-cnn"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
