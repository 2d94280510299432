"""Checking and then measuring one model on one input."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import sinbasis_kernels as sk
from sinbasis_kernels.sonic.layers import SonicNd

from . import timing, validation


@dataclass
class Row:
    """The result of one contender on one pass. A contender that failed has a `failure` and no figures.

    Attributes:
        contender: One of the names that `profile` accepts.
        passes: "forward" or "forward+backward".
        route: The backends that "sinbasis" used, such as "torch+triton".
        failure: Why the contender was not timed.
        error: The relative error of the output against the float64 definition.
        median_ms: The median wall-clock time of a call.
        spread_ms: Its interquartile range.
        graph_median_ms: The median time of a CUDA graph replay, on a GPU.
        graph_spread_ms: Its interquartile range.
        peak_bytes: The peak memory of the tensors that a call allocates.
        roofline: The time that the layers' unavoidable memory traffic needs, divided by the measured time.

    Example:
        >>> Row("eager", "forward", median_ms=1.5).failure is None
        True
    """

    contender: str
    passes: str
    route: str | None = None
    failure: str | None = None
    error: float | None = None
    median_ms: float | None = None
    spread_ms: float | None = None
    graph_median_ms: float | None = None
    graph_spread_ms: float | None = None
    peak_bytes: int | None = None
    roofline: float | None = None


def profile(
    model: nn.Module, x: Tensor, contenders: Sequence[str] = validation.CONTENDERS, rounds: int = 9
) -> list[Row]:
    """Time a layer or a model beside eager PyTorch, plain layers, and `torch.compile` of each.

    It runs on a copy with dropout off. A contender is timed only if it matches the float64 definition.

    Args:
        model: A layer of this package, or a module that contains some. It takes and returns one tensor.
        x: An input of any shape that `model` takes. A half-precision dtype selects autocast.
        contenders: Any of "sinbasis", "eager", "compiled", "plain" and "plain-compiled". For a SonicNet on
            volumes, also "nnunet" and "nnunet-compiled", which run nnU-Net's default network.
        rounds: The number of timed blocks for each contender, at least 2.

    Returns:
        A `Row` for each contender on the forward pass, and then for each on forward plus backward.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> rows = profile(sk.Sonic1d(4, 4, modes=2), torch.randn(2, 4, 32), ["sinbasis", "eager"], rounds=2)
        >>> [(row.contender, row.passes) for row in rows[:2]]
        [('sinbasis', 'forward'), ('eager', 'forward')]
    """
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, SonicNd | nn.modules.dropout._DropoutNd):
            module.eval()
    rows, modules = [], {}
    with torch.cuda.device_of(x):
        for name in contenders:
            try:
                module = validation.build_contender(name, model, x)
                modules[name] = module, validation.check_contender(name, module, model, x)
            except (validation.AccuracyError, torch._dynamo.exc.TorchDynamoException) as error:
                rows += [
                    Row(name, passes, failure=str(error).splitlines()[0]) for passes in validation.PASSES
                ]
        for passes in validation.PASSES:
            rows += _measure_pass(passes, modules, model, x, rounds)
    return sorted(rows, key=lambda row: (row.passes, contenders.index(row.contender)))


def _measure_pass(
    passes: str, modules: dict[str, tuple[nn.Module, float | None]], model: nn.Module, x: Tensor, rounds: int
) -> list[Row]:
    calls: dict[str, timing.Call] = {
        name: validation.make_pass(passes, module, validation.prepare_input(name, x))
        for name, (module, _) in modules.items()
    }
    wall_timings = timing.measure_interleaved(calls, x.device, rounds)
    graphs = {name: timing.capture_graph(call) for name, call in calls.items()} if x.is_cuda else {}
    graph_timings = timing.measure_interleaved(graphs, x.device, rounds)
    floor_ms = 1e3 * count_minimum_bytes(passes, model, x) / timing.measure_bandwidth(x.device)
    rows = []
    for name, call in calls.items():
        row = Row(name, passes, error=modules[name][1], peak_bytes=timing.measure_peak_bytes(call, x.device))
        row.median_ms, row.spread_ms = wall_timings[name]
        if name in graph_timings:
            row.graph_median_ms, row.graph_spread_ms = graph_timings[name]
        row.roofline = floor_ms / graph_timings.get(name, wall_timings[name]).median_ms
        if name == "sinbasis":
            with validation.make_autocast(x), torch.set_grad_enabled(passes != "forward"):
                row.route = sk.explain(model, x).route
        rows.append(row)
    return rows


def count_minimum_bytes(passes: str, model: nn.Module, x: Tensor) -> int:
    """Return the unavoidable memory traffic of the model's sine and SONIC layers.

    Forward reads X and writes Y. Backward reads X and Y's gradient, and writes X's. Weights count as X.
    """
    input_passes, output_passes = (1, 1) if passes == "forward" else (3, 2)
    calls = validation.collect_layer_calls(model, x)
    weight_bytes = sum(p.nbytes for layer, _, _ in calls for p in layer.parameters())
    return input_passes * weight_bytes + sum(
        (input_passes * x.numel() + output_passes * y.numel()) * y.element_size() for _, x, y in calls
    )
