"""The command line. Each command imports its dependencies when it runs, so that `--help` is instant."""

import argparse
import ctypes
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import InputError, config
from .profiling.catalogue import format_workload_help
from .studies import catalogue, presets

# The import names of the packages that each optional extra installs.
PACKAGES_BY_EXTRA = {
    "train": "lightning torchmetrics soxr soundfile safetensors yaml h5py tifffile av natsort scipy filelock",
    "timm": "timm",
    "export": "onnx onnxscript onnxruntime",
    "medical": "monai nibabel SimpleITK",
    "autoattack": "art multiprocess",
}
MAX_PRINTED_CLASS_COUNT = 10  # of those with the lowest recall


def _make_integer_type(minimum: int) -> Callable[[str], int]:
    """Return an argparse `type` for integers of at least `minimum`."""

    def parse_integer(text: str) -> int:
        try:
            return config.make_integer_parser(minimum)(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse_integer


def _format_main_metrics(metrics: dict[str, Any], prefix: str = "") -> str:
    """Format the classification scores, the Dice score or the MSE, whichever `metrics` has under `prefix`."""
    if f"{prefix}accuracy" in metrics:
        text = f"accuracy {metrics[f'{prefix}accuracy']:.1%}"
        if f"{prefix}f1" in metrics:  # The metrics.json of an older run format has fewer scores.
            text += f", balanced {metrics[f'{prefix}balanced_accuracy']:.1%}, F1 {metrics[f'{prefix}f1']:.3f}"
        return f"{text}, mAP {metrics[f'{prefix}map']:.3f}" if f"{prefix}map" in metrics else text
    if f"{prefix}dice" in metrics:
        dice = metrics[f"{prefix}dice"]
        return "no foreground" if dice is None else f"Dice {dice:.3f}"
    variance_fraction = metrics[f"{prefix}mse_over_variance"]
    variance_note = (
        "" if variance_fraction is None else f" ({variance_fraction:.3g} of the targets' variance)"
    )
    relative_l2 = metrics.get(f"{prefix}relative_l2")
    field_note = "" if relative_l2 is None else f"relative L2 {relative_l2:.3g}, "
    return f"{field_note}MSE {metrics[f'{prefix}mse']:.4g}{variance_note}"


def _get_command_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name != "command"}


def reuse_memory() -> None:
    """Make glibc's malloc keep freed memory for reuse.

    By default it returns large blocks to the kernel at once, and the page faults of reallocating them take
    up to a third of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # parameter numbers from <malloc.h>
        ctypes.CDLL(None).mallopt(m_trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def _run_train(arguments: argparse.Namespace) -> int:
    flag_options = config.parse_options({name: getattr(arguments, name) for name in config.FIELDS})
    options = (config.read_options(arguments.config) if arguments.config else {}) | flag_options
    if isinstance(arguments.resume, str):
        options["out"] = arguments.resume
    elif not arguments.resume:
        config.Config.from_options(options)  # Report an invalid option before the slow imports.
    from .commands.train import train
    from .utils.distributed import get_rank

    reuse_memory()
    metrics = train(resume=bool(arguments.resume), **options)
    if get_rank() == 0:
        if test_count := metrics["samples"].get("test"):
            test_result = f"{_format_main_metrics(metrics, 'test_')} on {test_count:,} held out"
        else:
            test_result = "no test set"
        cost = f"with {metrics['parameters']:,} parameters, in {metrics['seconds']:.0f} s"
        print(f"{options['out']}: {test_result}, {cost}")
    return 0


def _run_evaluate(arguments: argparse.Namespace) -> int:
    from .commands.evaluate import evaluate

    reuse_memory()
    report = evaluate(**_get_command_options(arguments))
    print(f"{arguments.run}: {_format_main_metrics(report)} on {report['samples']:,} samples")
    for size, metrics in report.get("by_size", {}).items():
        print(f"{f'at {size} ':<30}{_format_main_metrics(metrics)} on {metrics['samples']:,} samples")
    for metric_name in ("hd95", "mae", "wrapped_phase_error", "low_band_mse", "high_band_mse"):
        if metric_name in report:
            print(f"{metric_name:<30}{report[metric_name]:.4g}")
    recalls = sorted(report.get("recall_by_class", {}).items(), key=lambda item: item[1])
    for class_name, recall in recalls[:MAX_PRINTED_CLASS_COUNT]:
        print(f"{f'recall of {class_name} ':<30}{recall:.1%}")
    print(f"Robustness on {report['robustness'].pop('samples')} of them, at each level:")
    for perturbation_name, curves in report["robustness"].items():
        levels = curves.pop("levels")
        for metric_name, values in curves.items():
            cells = [f"{level}: {value:.3g}".ljust(15) for level, value in zip(levels, values, strict=True)]
            print(f"{f'{perturbation_name}, {metric_name}':<30}{''.join(cells).rstrip()}")
    print(f"Wrote report.json and the plots to {report['folder']}")
    return 0


def _run_predict(arguments: argparse.Namespace) -> int:
    from .commands.predict import predict

    rows = predict(**_get_command_options(arguments))
    print(f"Wrote {len(rows):,} predictions to {arguments.out}")
    return 0


def _run_export(arguments: argparse.Namespace) -> int:
    from .commands.export import export

    for path, relative_error in export(arguments.run, arguments.out).items():
        print(f"Wrote {path}, with a relative error of {relative_error:.1e}")
    return 0


def _run_profile(arguments: argparse.Namespace) -> int:
    from .profiling.command import run_profile

    return run_profile(arguments)


def _run_tune(arguments: argparse.Namespace) -> int:
    from .profiling.tune_command import run_tune

    return run_tune(arguments)


def _run_study(arguments: argparse.Namespace) -> int:
    # Report an invalid option before the slow imports.
    catalogue.find_study(arguments.name, arguments.preset, arguments.data)
    from .studies import summary
    from .studies.runner import study

    reuse_memory()
    report = study(**_get_command_options(arguments))
    rows = summary.make_table(report)
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(report["question"])
    for row in rows:
        print("  ".join(map(str.ljust, row, column_widths)).rstrip())
    print(summary.describe_method(report))
    print(f"Wrote {Path(arguments.out, arguments.name)}-{arguments.preset}.md, .png and .json")
    return 0


def _run_doctor(_: argparse.Namespace) -> int:
    from .doctor import run_doctor

    return run_doctor()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sinbasis", description="Train, apply and profile SinBasis and SONIC models."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    train = subparsers.add_parser("train", help="train a model and write a run directory")
    train.set_defaults(command=_run_train)
    train.add_argument(
        "--config", type=Path, metavar="YAML", help="a file of these options, which flags override"
    )
    train.add_argument(
        "--resume", nargs="?", const=True, metavar="RUN", help="resume RUN, or the run in --out"
    )
    for name, field in config.FIELDS.items():
        is_boolean = field.metadata["parse"] is config.parse_boolean
        default_note = "" if is_boolean or field.default is None else f" (default: {field.default})"
        train.add_argument(
            config.format_flag(name),
            action=argparse.BooleanOptionalAction if is_boolean else "store",
            help=field.metadata["help"] + default_note,
        )

    evaluate = subparsers.add_parser("evaluate", help="compute and plot a run's metrics and robustness")
    evaluate.set_defaults(command=_run_evaluate)
    evaluate.add_argument("run", metavar="RUN")
    evaluate.add_argument("--data", help="other data to evaluate (default: the run's test set)")
    evaluate.add_argument("--out", metavar="DIRECTORY", help="new or empty (default: a new one in RUN)")
    evaluate.add_argument(
        "--samples",
        type=_make_integer_type(1),
        default=64,
        metavar="N",
        help="the number of samples for the robustness curves (default: 64)",
    )
    evaluate.add_argument(
        "--no-attacks",
        dest="attacks",
        action="store_false",
        help="skip the adversarial attacks, which are slow",
    )
    evaluate.add_argument("--autoattack", action="store_true", help="add AutoAttack, for a classifier")
    evaluate.add_argument(
        "--phase", action="store_true", help="the targets are angles in radians: add the wrapped phase error"
    )

    predict = subparsers.add_parser("predict", help="apply a run to new files")
    predict.set_defaults(command=_run_predict)
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="files, directories, manifests or tables")
    predict.add_argument(
        "--out", required=True, metavar="PATH", help="a new CSV file, or a directory for images or masks"
    )
    predict.add_argument(
        "--refine",
        action=argparse.BooleanOptionalAction,
        help="refine a streaking run's phase by fitting the trace (default: yes, if the run has an "
        "experiment); an --out that does not end in .csv also receives figures",
    )

    evaluate.add_argument("--group", help="the column of groups in --data, or none (default: the run's)")
    for subparser in (evaluate, predict):
        subparser.add_argument(
            "--extrapolate", action="store_true", help="accept values that are far from the training samples'"
        )
        for name in config.READ_OPTIONS:
            help_text = config.FIELDS[name].metadata["help"]
            subparser.add_argument(config.format_flag(name), help=f"{help_text} (default: the run's)")

    export = subparsers.add_parser("export", help="write a run as ONNX and as a torch.export program")
    export.set_defaults(command=_run_export)
    export.add_argument("run", metavar="RUN")
    export.add_argument("--out", metavar="DIRECTORY", help="new or empty (default: RUN/export)")

    profile = subparsers.add_parser(
        "profile",
        help="benchmark layers or models against eager PyTorch",
        epilog=format_workload_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    profile.set_defaults(command=_run_profile)
    profile.add_argument("workloads", nargs="*", default=["sonic", "sine"], help="default: sonic sine")
    profile.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: bfloat16 on a GPU, else float32"
    )
    profile.add_argument(
        "--channels-last", action="store_true", help="use the channels-last layout for every implementation"
    )
    profile.add_argument("--no-compile", dest="compile", action="store_false", help="skip torch.compile")
    profile.add_argument(
        "--rounds",
        type=_make_integer_type(2),
        default=9,
        metavar="N",
        help="timing rounds for each implementation (default: 9)",
    )
    profile.add_argument(
        "--out", type=Path, metavar="STEM", help="write STEM.json and STEM.png (default: in profile/)"
    )

    tune = subparsers.add_parser(
        "tune",
        help="select the fastest kernel configurations on this GPU, for later processes",
        epilog=format_workload_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    tune.set_defaults(command=_run_tune)
    tune.add_argument("targets", nargs="+", metavar="WORKLOAD_OR_RUN")
    tune.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="default: a run's precision, or bfloat16 for a workload",
    )
    tune.add_argument("--channels-last", action="store_true", help="a workload's layout")
    tune.add_argument(
        "--batch-size", type=_make_integer_type(1), metavar="N", help="default: the run's batch size"
    )

    study = subparsers.add_parser(
        "study",
        help="compare layers over several seeds",
        epilog="studies:"
        + "".join(f"\n  {name:<12}{definition.question}" for name, definition in catalogue.STUDIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    study.set_defaults(command=_run_study)
    study.add_argument("name", metavar="NAME")
    study.add_argument("--preset", choices=presets.PRESETS, default="small", help="default: small")
    study.add_argument("--seeds", type=_make_integer_type(1), metavar="N", help="default: 5, or 6 for digits")
    study.add_argument("--data", help="the real data of digits, fringes and transfer")
    study.add_argument(
        "--out",
        default="studies",
        metavar="DIRECTORY",
        help="finished trials in it are reused (default: studies)",
    )
    for subparser in (evaluate, predict, profile, study):
        subparser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")

    doctor = subparsers.add_parser(
        "doctor", help="test each backend, and explain how to install the missing ones"
    )
    doctor.set_defaults(command=_run_doctor)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for invalid input, and 130 after Ctrl-C."""
    arguments = _build_parser().parse_args(argv)
    try:
        return arguments.command(arguments)
    except (InputError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        extra = next(
            (name for name, packages in PACKAGES_BY_EXTRA.items() if package in packages.split()), None
        )
        if extra is None:
            raise
        message = f'{package} is not installed; in the project directory, run: pip install ".[{extra}]"'
    except KeyboardInterrupt:
        print("sinbasis: interrupted", file=sys.stderr)
        return 130
    print(f"sinbasis: {message}", file=sys.stderr)
    return 2
