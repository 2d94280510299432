"""Models, data, training, studies and profiling on top of `sinbasis_kernels`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .commands.evaluate import evaluate
    from .commands.export import export
    from .commands.predict import predict
    from .commands.train import train
    from .studies.runner import study

__all__ = ["InputError", "evaluate", "export", "predict", "study", "train"]

_MODULE_BY_FUNCTION = {
    "train": ".commands.train",
    "evaluate": ".commands.evaluate",
    "predict": ".commands.predict",
    "export": ".commands.export",
    "study": ".studies.runner",
}


class InputError(ValueError):
    """An input file or an option is invalid. The message names the file or option, and the cause.

    The command line prints the message without a traceback, and exits with status 2.

    Example:
        >>> import sinbasis
        >>> try:
        ...     sinbasis.train(model="sin-cnn", data="fringes", out="run", lr=2)
        ... except sinbasis.InputError as error:
        ...     print(error)
        --lr must be a number in [0, 1); got 2
    """


def log_info(message: str) -> None:
    """Print a status message to stderr, which keeps it apart from the results on stdout."""
    print(message, file=sys.stderr)


def __getattr__(name: str) -> Any:
    """Import an entry point on first access, because importing torch and Lightning takes seconds."""
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module 'sinbasis' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_FUNCTION[name], __name__), name)
