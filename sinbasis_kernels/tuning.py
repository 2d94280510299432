"""`autotune`, which selects each stage's implementation on the user's GPU, and `precompile`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .runtime import autotune as selection
from .runtime import search
from .runtime.backends import get_current_backend, get_triton_version
from .runtime.tuned_selections import Candidate, save_selection
from .utils.isolation import preserve_rng_state
from .utils.torch_internals import tree_leaves


class TunedStage(NamedTuple):
    """The result for the calls of one stage with the same shapes."""

    stage: str
    shape: tuple[int, ...]  # of the stage's first tensor
    call_count: int
    default: str  # the backend that "auto" selects without tuning
    default_seconds: float  # the device time of one call
    selected: str  # the backend and its configuration
    seconds: float
    candidate_count: int  # of those that were timed
    failures: dict[str, str]  # the cause, for each candidate that failed to compile, launch or validate


@dataclass(frozen=True)
class TuningReport:
    """The result of `autotune`. Its `repr` is a table with one row for each stage and shape.

    Attributes:
        stages: The rows, in execution order.
        note: Why nothing was tuned, or why later processes can't use the results. Otherwise None.
    """

    stages: tuple[TunedStage, ...] = ()
    note: str | None = None

    @property
    def default_seconds(self) -> float:
        """The device time of all stage calls without tuning."""
        return sum(row.call_count * row.default_seconds for row in self.stages)

    @property
    def seconds(self) -> float:
        """The device time of all stage calls with tuning."""
        return sum(row.call_count * row.seconds for row in self.stages)

    @property
    def gain(self) -> float:
        """`default_seconds / seconds`, or 1 if nothing was tuned."""
        return self.default_seconds / self.seconds if self.stages else 1.0

    def __repr__(self) -> str:
        if not self.stages:
            return f"nothing was tuned: {self.note}"
        rows = [("stage", "shape", "calls", "default", "µs", "tuned µs", "gain", "selected")]
        for row in self.stages:
            timings = _format_timings(row.default_seconds, row.seconds)
            shape = "×".join(map(str, row.shape))
            rows.append((row.stage, shape, str(row.call_count), row.default, *timings, row.selected))
        rows.append(("total", "", "", "", *_format_timings(self.default_seconds, self.seconds), ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<><>>><", widths)).rstrip() for row in rows]
        lines += [
            f"{row.stage} skipped {candidate}: {cause.splitlines()[0]}"
            for row in self.stages
            for candidate, cause in row.failures.items()
        ]
        return "\n".join(filter(None, (*lines, self.note)))


def _format_timings(default_seconds: float, seconds: float) -> tuple[str, str, str]:
    return f"{default_seconds * 1e6:.1f}", f"{seconds * 1e6:.1f}", f"{default_seconds / seconds:.2f}×"


def _describe_candidate(candidate: Candidate) -> str:
    return ", ".join(filter(None, (selection.DISPLAY_NAMES[candidate.backend], candidate.config.describe())))


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _get_unsupported_reason(model: nn.Module, inputs: Any) -> str | None:
    """Return why no Triton kernel can run in `model`, or None if one may."""
    tensors = [*model.parameters(), *(x for x in tree_leaves(inputs) if isinstance(x, Tensor))]
    if not any(map(selection.is_on_gpu, tensors)):
        if torch.cuda.is_available():
            return "the model and its inputs are not on a GPU"
        return "the kernels need a GPU, and torch finds none"
    return None if get_triton_version() else "Triton is not installed"


def autotune(model: nn.Module, /, *example_inputs: Any, **keyword_inputs: Any) -> TuningReport:
    """Select the fastest implementation and configuration of each stage of a model, on its GPU.

    Every candidate is compiled, validated against torch, and timed by CUDA graph replay. The backend "auto"
    then uses the winners for exactly these shapes, in this process and in later ones on the same GPU model.

    Call it as you call the model: in the same training mode, gradient mode and autocast context, and before
    capturing a CUDA graph. The model's parameters, gradients and buffers, the inputs, and torch's random
    number generators are not changed.

    Args:
        model: A layer of this package, or a model that contains some.
        *example_inputs: The model's arguments. Their shapes, dtypes, layouts and `requires_grad` matter.
        **keyword_inputs: The model's keyword arguments.

    Returns:
        A report that prints as a table of each stage's device time before and after tuning. `gain` is the
        ratio of the totals. Without a GPU, or in deterministic mode, `stages` is empty and `note` says why.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> report = sk.autotune(sk.Sonic2d(8, 8, modes=4), torch.randn(2, 8, 28, 28))  # on the CPU
        >>> report.gain, report.stages
        (1.0, ())
    """
    _check_model(model)
    if reason := _get_unsupported_reason(model, (example_inputs, keyword_inputs)):
        return TuningReport(note=reason)
    if torch.are_deterministic_algorithms_enabled():
        return TuningReport(note="deterministic mode always uses the default configurations")
    calls = search.collect_calls(model, example_inputs, keyword_inputs)
    rows, note = [], None if calls else "no stage of the model uses a kernel on these inputs; see sk.explain"
    try:
        with torch.no_grad(), preserve_rng_state(*model.parameters()):  # Graph capture registers the RNG.
            search.compile_candidates(calls)
            for call in calls:
                with search.select_device(call.signature.device):
                    untuned, tuned = search.find_fastest(call)
                if error := save_selection(call.signature, *tuned, untuned.seconds):
                    note = f"only this process uses the results, because the cache is not writable: {error}"
                rows.append(_make_row(call, untuned, tuned))
    finally:
        selection.clear_cached_selections()
    return TuningReport(tuple(rows), note)


def _make_row(call: search.StageCall, untuned: search.Measurement, tuned: search.Measurement) -> TunedStage:
    return TunedStage(
        stage=call.stage.name,
        shape=tuple(tree_leaves(call.arguments)[0].shape),
        call_count=call.call_count,
        default=_describe_candidate(untuned.candidate),
        default_seconds=untuned.seconds,
        selected=_describe_candidate(tuned.candidate),
        seconds=tuned.seconds,
        candidate_count=len(call.candidates),
        failures={_describe_candidate(candidate): cause for candidate, cause in call.failures.items()},
    )


def precompile(model: nn.Module, /, *example_inputs: Any, **keyword_inputs: Any) -> None:
    """Compile the Triton kernels of a model in parallel. Its first call would compile them one at a time.

    It runs the model once in torch operations, with no side effect, as `autotune` does. It does nothing
    without a GPU, or unless the backend is "auto".

    Args:
        model: A layer of this package, or a model that contains some.
        *example_inputs: The model's arguments.
        **keyword_inputs: The model's keyword arguments.

    Returns:
        None.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> sk.precompile(sk.Sonic2d(8, 8, modes=4), torch.randn(2, 8, 28, 28))
    """
    _check_model(model)
    if get_current_backend() == "auto" and not _get_unsupported_reason(
        model, (example_inputs, keyword_inputs)
    ):
        calls = search.collect_calls(model, example_inputs, keyword_inputs)
        with torch.no_grad():
            search.compile_candidates(calls, defaults_only=True)
