"""Finding the fastest implementation of each stage call of a model, by device time."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..utils.isolation import run_isolated
from ..utils.torch_internals import tree_map_only
from . import graph_timing
from .backends import BackendError, backend
from .kernel_config import DEFAULT_CONFIG
from .stages import Stage, load_launcher, observe_calls
from .tuned_selections import CallSignature, Candidate, get_call_signature
from .validation import make_random_inputs

if TYPE_CHECKING:
    from ..triton_utils.compilation import DryRun

MIN_GAIN = 1.03  # A smaller difference from the default is treated as noise.


@dataclass
class StageCall:
    """The calls of one stage with one signature."""

    stage: Stage
    signature: CallSignature
    arguments: tuple[Any, ...]  # Floating-point tensors are on the meta device, so they hold no memory.
    call_count: int = 0
    candidates: list[Candidate] = field(default_factory=list)  # those with distinct launches
    failures: dict[Candidate, str] = field(default_factory=dict)

    def allocate_arguments(self) -> tuple[Any, ...]:
        """Return the arguments on their device. The floating-point tensors are uninitialized."""
        return tree_map_only(
            Tensor,
            lambda x: torch.empty_like(x, device=self.signature.device) if x.is_meta else x,
            self.arguments,
        )

    def run_candidate(self, candidate: Candidate) -> Any:
        arguments = self.allocate_arguments()
        with select_device(self.signature.device):
            return self.stage.get_implementation(candidate)(*arguments)


class Measurement(NamedTuple):
    candidate: Candidate
    seconds: float


def select_device(device: torch.device) -> torch.cuda.device:
    """Return a context in which `device` is the current GPU. It does nothing for another device type."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def collect_calls(
    model: nn.Module, inputs: tuple[Any, ...], keyword_inputs: dict[str, Any]
) -> list[StageCall]:
    """Return the distinct stage calls that "auto" could give to a kernel. This compiles no kernel."""
    calls: dict[CallSignature, StageCall] = {}

    def add_call(stage: Stage, device: torch.device, arguments: tuple[Any, ...]) -> None:
        signature = get_call_signature(stage.triton_impl, device, arguments)
        meta_arguments = tree_map_only(
            Tensor, lambda x: torch.empty_like(x, device="meta") if x.is_floating_point() else x, arguments
        )
        calls.setdefault(signature, StageCall(stage, signature, meta_arguments)).call_count += 1

    with backend("auto"), observe_calls(add_call):
        run_isolated(model, inputs, keyword_inputs)
    return list(calls.values())


def compile_candidates(calls: list[StageCall], defaults_only: bool = False) -> None:
    """Compile the Triton candidates of all `calls` in parallel, and fill each call's `candidates`."""
    triton_candidates = [
        (call, candidate)
        for call in calls
        for candidate in call.stage.list_candidates()
        if candidate.backend == "triton" and (candidate.config == DEFAULT_CONFIG or not defaults_only)
    ]
    dry_runs: list[DryRun] = load_launcher("triton_utils.compilation:compile_in_parallel")(
        functools.partial(call.run_candidate, candidate) for call, candidate in triton_candidates
    )
    for (call, candidate), dry_run in zip(triton_candidates, dry_runs, strict=True):
        if candidate.config == DEFAULT_CONFIG:  # the first candidate of each call
            default_run, distinct_launches = dry_run, set()
        if default_run.error or dry_run.launches in distinct_launches:
            continue
        if dry_run.error:
            call.failures[candidate] = dry_run.error
        elif dry_run.result_layouts != default_run.result_layouts:  # Other stages read them in place.
            call.failures[candidate] = "the layouts of its results differ from the default configuration's"
        else:
            distinct_launches.add(dry_run.launches)
            call.candidates.append(candidate)
    for call in calls:
        call.candidates += [each for each in call.stage.list_candidates() if each.backend != "triton"]


def measure_candidate(stage: Stage, candidate: Candidate, inputs: tuple[Any, ...]) -> float:
    """Return the device time of `candidate` in seconds."""
    implementation = stage.get_implementation(candidate)
    return graph_timing.measure_device_seconds(lambda: implementation(*inputs))


def find_fastest(call: StageCall) -> tuple[Measurement, Measurement]:
    """Return the untuned selection and the fastest valid candidate. Invalid ones go to `call.failures`."""
    stage, inputs = call.stage, make_random_inputs(call.allocate_arguments())
    default_selection = stage.select_untuned_backend(inputs)
    assert default_selection is not None
    default, seconds = Candidate(default_selection.backend), {}
    # Each has its own seed. Otherwise an element that a kernel fails to write could pass validation,
    # because the allocator reuses the memory of the previous candidate's results.
    for seed, candidate in enumerate([each for each in call.candidates if each != default], 2):
        try:
            stage.validate_candidate(candidate, inputs, seed)
            seconds[candidate] = measure_candidate(stage, candidate, inputs)
        except BackendError:
            call.candidates.remove(candidate)
        except Exception as error:  # Compilers and drivers raise any type.
            call.failures[candidate] = f"{type(error).__name__}: {error}"
            call.candidates.remove(candidate)
    # The default and the winner are timed in succession, so that neither a change of the GPU's clock
    # rate nor the minimum of many noisy timings appears as a gain.
    untuned = Measurement(default, measure_candidate(stage, default, inputs))
    fastest = min(seconds, key=seconds.__getitem__, default=default)
    tuned = untuned if fastest == default else Measurement(fastest, measure_candidate(stage, fastest, inputs))
    return untuned, tuned if tuned.seconds * MIN_GAIN < untuned.seconds else untuned
