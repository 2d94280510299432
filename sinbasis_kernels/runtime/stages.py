"""A stage is one step of an op, with a torch, a Triton and optionally a CUDA implementation.

All implementations take the same arguments and return the same tensors in the same layouts. So the shapes
alone determine what an op saves, and each stage can use a different backend.
"""

import contextlib
import functools
import importlib.util
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.precision import disable_autocast
from ..utils.torch_internals import tree_leaves
from . import autotune, launch_cache
from .autotune import Implementation
from .backends import BackendError
from .kernel_config import DEFAULT_CONFIG, VARIATIONS, KernelConfig, use_kernel_config
from .tuned_selections import BackendSelection, Candidate, get_call_signature, load_selection
from .validation import check_results, make_random_inputs


class Step(NamedTuple):
    """One execution of a stage, as `explain` reports it."""

    stage: str
    route: str  # the backend that ran it
    reason: str  # why that backend was selected
    method: str = ""  # the algorithm, if the backend has several
    moved: int = 0  # modeled bytes read and written: each tensor once, with no cache


CallObserver = Callable[["Stage", torch.device, tuple[Any, ...]], None]

# These belong to the process, because autograd runs a GPU's backward pass on another thread.
_steps: list[Step] | None = None
_call_observer: CallObserver | None = None


@contextlib.contextmanager
def collect_steps() -> Iterator[list[Step]]:
    """Yield a list that receives the steps which run in the enclosed code."""
    global _steps
    previous_steps, _steps = _steps, []
    try:
        yield _steps
    finally:
        _steps = previous_steps


@contextlib.contextmanager
def observe_calls(observer: CallObserver) -> Iterator[None]:
    """Pass each stage call that could use a kernel to `observer`, and run it in torch instead."""
    global _call_observer
    previous_observer, _call_observer = _call_observer, observer
    try:
        with collect_steps():  # No op replays a launch plan in this context.
            yield
    finally:
        _call_observer = previous_observer


def is_collecting_steps() -> bool:
    return _steps is not None


def record_step(stage: str, backend: str, reason: str) -> None:
    """Report work that is not a `Stage` to `collect_steps`."""
    if _steps is not None:
        _steps.append(Step(stage, backend, reason))


def get_triton_unsupported_reason(backend: str, x: Tensor) -> str | None:
    """Return why every stage on x must use torch, or None if kernels may run."""
    if backend == "torch":
        return 'the backend is "torch"'
    if backend == "auto" and not autotune.is_on_gpu(x):
        return "the Triton kernels need a GPU"
    return None


@functools.cache
def load_launcher(name: str) -> Implementation:
    """Import the function "module:function" from a module of this package that needs Triton."""
    if importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed")
    return pkgutil.resolve_name(f"sinbasis_kernels.{name}")


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of an op. A kernel implementation raises BackendError for a call that it doesn't support.

    Attributes:
        name: The name that `explain` and errors show.
        torch_impl: The implementation in torch operations.
        triton_impl: The Triton launcher as "module:function", which is imported on first use.
        activation_count: The number of leading arguments whose batch and sizes vary between calls.
        cuda_impl: The CUDA launcher, if there is one.
        calls_stages: Whether `torch_impl` runs other stages, and so takes the backend first.
        is_discontinuous: Whether a rounding error can flip an element of the result, as at a ReLU.
        describe: Maps `(backend, *arguments)` to the method's name and the bytes of its temporaries.
        methods: The values of `KernelConfig.method`. The launcher ignores one that doesn't support a call.
    """

    name: str
    _: KW_ONLY
    torch_impl: Implementation
    triton_impl: str
    activation_count: int
    cuda_impl: Implementation | None = None
    calls_stages: bool = False
    is_discontinuous: bool = False
    describe: Callable[..., tuple[str, int]] = lambda *_: ("", 0)
    methods: tuple[str, ...] = ()

    def __call__(self, backend: str, *arguments: Any) -> Any:
        """Run the stage. The first argument is a tensor, or a tuple that starts with one."""
        reference_tensor = _get_reference_tensor(arguments)
        with torch.cuda.device_of(reference_tensor):
            if _call_observer and not get_triton_unsupported_reason(backend, reference_tensor):
                _call_observer(self, reference_tensor.device, arguments)
                return self._run_torch_impl("torch", *arguments)
            selected, reason, config = self._select_backend(backend, reference_tensor, arguments)
            try:
                result = self._run_implementation(selected, config, backend, *arguments)
            except BackendError as error:
                display_name = autotune.DISPLAY_NAMES[selected]
                raise BackendError(f"{display_name} can't run the stage {self.name!r}: {error}") from None
            if _steps is not None:
                with use_kernel_config(config):
                    method, temporary_bytes = self.describe(selected, *arguments)
                tensor_bytes = sum(
                    x.nbytes for x in tree_leaves((arguments, result)) if isinstance(x, Tensor)
                )
                _steps.append(Step(self.name, selected, reason, method, tensor_bytes + temporary_bytes))
        return result

    def list_candidates(self) -> list[Candidate]:
        """Return every implementation and configuration. Several may be identical for a given call."""
        configs = [each._replace(method=method) for method in ("", *self.methods) for each in VARIATIONS]
        other_backends = ("cuda", "torch") if self.cuda_impl else ("torch",)
        return [*(Candidate("triton", config) for config in configs), *map(Candidate, other_backends)]

    def get_implementation(self, candidate: Candidate) -> Implementation:
        """Return `candidate` as a function of the stage's arguments."""
        return functools.partial(self._run_implementation, *candidate, "auto")

    def validate_candidate(self, candidate: Candidate, arguments: tuple[Any, ...], seed: int = 0) -> None:
        """Raise unless `candidate` matches torch on random inputs of the shapes of `arguments`."""
        if candidate.backend != "torch":
            inputs = make_random_inputs(arguments, seed)
            results = self.get_implementation(candidate)(*inputs)
            check_results(results, self._run_torch_impl("torch", *inputs), inputs, self.is_discontinuous)

    def select_untuned_backend(self, arguments: tuple[Any, ...]) -> BackendSelection | None:
        """Return what "auto" selects without `sk.autotune`, or None if a graph capture prevents that."""
        implementations = {
            candidate.backend: self.get_implementation(candidate)
            for candidate in self.list_candidates()
            if candidate.config == DEFAULT_CONFIG
        }
        # CUDA supports only some sizes of a bucket, so its method or its error separates buckets.
        try:
            variant = self.describe("cuda", *arguments)[0] if self.cuda_impl else ""
        except RuntimeError as error:
            variant = str(error)
        with collect_steps():  # The caller must not see the steps of autotuning.
            return autotune.select_backend(
                self.triton_impl,
                implementations,
                arguments,
                reference_tensor=_get_reference_tensor(arguments),
                activation_count=self.activation_count,
                variant=variant,
                is_discontinuous=self.is_discontinuous,
            )

    def _load_tuned_selection(
        self, device: torch.device, arguments: tuple[Any, ...]
    ) -> BackendSelection | None:
        # Configurations sum in different orders, so results would depend on the contents of the cache.
        if torch.are_deterministic_algorithms_enabled():
            return None
        with collect_steps():
            return load_selection(
                get_call_signature(self.triton_impl, device, arguments),
                self.list_candidates,
                functools.partial(self.validate_candidate, arguments=arguments),
            )

    def _select_backend(
        self, requested: str, reference_tensor: Tensor, arguments: tuple[Any, ...]
    ) -> BackendSelection:
        if reason := get_triton_unsupported_reason(requested, reference_tensor):
            return BackendSelection("torch", reason)
        if requested != "auto":
            return BackendSelection(
                requested if self.cuda_impl else "triton", f'the backend is "{requested}"'
            )
        device = reference_tensor.device
        if selection := autotune.get_cached_selection(self.triton_impl, device, arguments):
            return selection
        selection = self._load_tuned_selection(device, arguments) or self.select_untuned_backend(arguments)
        if selection is None:
            return BackendSelection(
                "torch", "no kernel can be validated while a CUDA graph is captured; warm up first"
            )
        autotune.cache_selection(self.triton_impl, device, arguments, selection)
        return selection

    def _run_implementation(
        self, selected: str, config: KernelConfig, requested: str, *arguments: Any
    ) -> Any:
        if selected == "triton":
            with use_kernel_config(config):
                return load_launcher(self.triton_impl)(*arguments)
        if selected == "cuda" and self.cuda_impl:
            return self.cuda_impl(*arguments)
        return self._run_torch_impl(requested, *arguments)

    @launch_cache.record_as_single_call  # torch's settings can change its temporaries' layouts.
    def _run_torch_impl(self, requested: str, *arguments: Any) -> Any:
        with disable_autocast(_get_reference_tensor(arguments)):
            return (
                self.torch_impl(requested, *arguments) if self.calls_stages else self.torch_impl(*arguments)
            )


def _get_reference_tensor(arguments: tuple[Any, ...]) -> Tensor:
    return arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
