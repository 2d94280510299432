"""`explain`, which reports the backend that runs each stage of a layer, and why it was selected."""

from dataclasses import dataclass

from torch import Tensor, nn

from .runtime.assembler import describe_tensor_core_instructions
from .runtime.backends import BackendError
from .runtime.stages import Step, collect_steps
from .utils.isolation import run_isolated


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`. Its `repr` is a table with one row for each stage.

    Attributes:
        steps: The stages in execution order. Each has its name (`stage`), its backend (`route`), the
            `reason` for that backend, the algorithm (`method`) and the modeled bytes (`moved`).
        tensor_core_instructions: On compute capability 9.0, whether the kernels use wgmma or mma.sync,
            and why. None on other devices.
    """

    steps: tuple[Step, ...]
    tensor_core_instructions: str | None = None

    @property
    def route(self) -> str:
        """The backends that ran, such as "triton" or "torch+triton"."""
        return "+".join(sorted({step.route for step in self.steps}))

    @property
    def moved(self) -> int:
        """The modeled bytes that all stages read and write: each tensor once, with no cache."""
        return sum(step.moved for step in self.steps)

    def __repr__(self) -> str:
        if not self.steps:
            return "no sine or SONIC layer ran"
        total = Step(
            "total", "", "bytes are modeled: each tensor once, and each FFT as one pass", moved=self.moved
        )
        stage_width = max(len(step.stage) for step in self.steps)
        lines = []
        for step in (*self.steps, total):
            traffic = f"{step.moved / 1e6:.2f} MB" if step.moved else "uncounted"
            details = "; ".join(filter(None, (step.method, step.reason)))
            lines.append(f"{step.stage:{stage_width}}  {step.route:6}  {traffic:>12}  {details}")
        return "\n".join(filter(None, (*lines, self.tensor_core_instructions)))


def explain(layer: nn.Module, x: Tensor) -> Explanation:
    """Run a module forward and backward, and report the backend that runs each stage.

    The module's gradients and buffers, and the random number generators, are not changed. If the current
    backend doesn't support a stage, the report ends with the message of the `BackendError`.

    Args:
        layer: A layer of this package, or a model that contains some.
        x: The input of `layer`. The backward pass computes its gradient only if `x.requires_grad` is set.

    Returns:
        An explanation that prints as a table of each stage's backend, modeled memory traffic, algorithm
        and selection reason. `steps` holds the rows, `route` the backends, and `moved` the total bytes.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> with sk.backend("torch"):
        ...     explanation = sk.explain(sk.Sonic2d(8, 8, modes=4), torch.randn(2, 8, 28, 28))
        >>> explanation.route
        'torch'
        >>> [step.stage for step in explanation.steps[:3]]
        ['in_mix', 'spectral core', 'out_mix']
    """
    with collect_steps() as steps:
        try:
            run_isolated(layer, (x,), {})
        except BackendError as error:
            steps.append(Step("next stage", "none", str(error)))
    return Explanation(tuple(steps), describe_tensor_core_instructions(x.device))
