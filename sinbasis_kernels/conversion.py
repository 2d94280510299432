"""`convert` and `fold`, which change the layers of an existing model in place.

A layer's `__class__` is reassigned and the object stays the same, so its hooks and all references to it
remain valid.
"""

import collections
import fnmatch
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from .block.layers import SinConvBlock2d
from .capsule.layers import Capsule, SinCapsule
from .sine.layers import SinConv1d, SinConv2d, SinConv3d, SineLayer, SinLinear
from .sonic.conversion import convert_to_sonic, get_sonic_skip_reason
from .sonic.functional import BOUNDARIES
from .utils.checks import check_choice, check_integer
from .utils.precision import OUTPUT_TOLERANCE

MAX_FIXED_SINE_WEIGHT = 0.95  # Above this magnitude, the derivative of the sine is below 1/3.
_SINE_CLASSES: dict[type, type] = {
    nn.Conv1d: SinConv1d,
    nn.Conv2d: SinConv2d,
    nn.Conv3d: SinConv3d,
    nn.Linear: SinLinear,
    Capsule: SinCapsule,
}
_FOLDED_CLASSES = {sine_class: base_class for base_class, sine_class in _SINE_CLASSES.items()} | {
    SinConvBlock2d: nn.Sequential
}
_NOT_A_PARAMETER_REASON = "its weight is not an nn.Parameter, as after pruning, weight norm or sharding"
_CONVERSIONS = ("sin", "tunable", "sonic")
_ROOT_LABEL = "(the model)"  # shown for the root module, whose name is empty
LayerFilter = str | Iterable[str] | Callable[[str, nn.Module], bool]


@dataclass
class Report:
    """The result of `convert` or `fold`. Its `repr` is a table with one row for each layer.

    Attributes:
        changed: Maps the name of each changed layer to its old and new class.
        skipped: Maps the name of each skipped layer to the reason.
        note: States whether `convert` preserved the model's function.
        to: The argument `to` of `convert`, or None for a report of `fold`.
        modes: The argument `modes` of `convert`.
        boundary: The boundary of the SONIC layers, or None if `to` is not "sonic".
    """

    changed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    note: str = ""
    to: str | None = None
    modes: int | None = None
    boundary: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data for JSON or `torch.save`, which `convert` also accepts."""
        return asdict(self)

    def __repr__(self) -> str:
        summary = f"{len(self.changed)} changed, {len(self.skipped)} skipped. {self.note}".strip()
        rows = [
            (status, name or _ROOT_LABEL, description)
            for status, layers in (("changed", self.changed), ("skipped", self.skipped))
            for name, description in layers.items()
        ]
        name_width = max((len(name) for _, name, _ in rows), default=0)
        lines = [f"{status}  {name:{name_width}}  {description}" for status, name, description in rows]
        return "\n".join([summary, *lines])


def convert(
    model: nn.Module,
    to: str | Report | Mapping[str, Any] = "sin",
    *,
    include: LayerFilter | None = None,
    modes: int | None = None,
    boundary: str | None = None,
) -> Report:
    """Convert a model's convolutions, linear layers and capsules to sine or SONIC layers, in place.

    The sine conversions preserve the model's function. For each row p of a weight W:

        to="sin"       raw_weight[p] = asin(W[p]), if max|W| <= 0.95
        to="tunable"   raw_weight[p] = asin(W[p] / amplitude[p]), with amplitude[p] = max(1, 2 · max|W[p]|)

    Converted layers keep their hooks and get new parameters, so create the optimizer afterwards.

    The values of the weights decide which layers convert. To load a converted model's state dict into a
    rebuilt model, pass the first conversion's report as `to`. Exactly its changed layers are then converted,
    whatever their values: weights that the conversion cannot represent are clamped, as loading replaces them.

    Args:
        model: The module to convert. It may itself be a single layer.
        to: "sin", "tunable" or "sonic". "sonic" replaces spatial convolutions with untrained SONIC layers
            that have the same channel counts and output shapes. Or an earlier report, or its `to_dict()`.
        include: The layers to convert, or None for all. Either one or more glob patterns that match the
            name of a layer or of a parent module, such as "patch_embed" or "layer[34].*.conv2", or a
            predicate that takes (name, layer).
        modes: For "sonic", the mode count of each layer that is not depthwise. None selects
            min(C_in, C_out) / 2, clamped to the range 8 to 64.
        boundary: For "sonic", "circular" or "zeros". None selects "circular".

    Returns:
        A report whose `changed` and `skipped` dictionaries map layer names to the change or the reason.

    Raises:
        ValueError: If `to` is unknown, a pattern in `include` matches no layer, or a report does not fit
            the model, or an option does not apply to `to`. The model is unchanged.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3), torch.nn.ReLU(), torch.nn.Linear(6, 2))
        >>> x = torch.randn(4, 1, 8, 8)
        >>> expected = model(x)
        >>> report = sk.convert(model, to="tunable")
        >>> report.changed
        {'0': 'Conv2d → tunable SinConv2d', '2': 'Linear → tunable SinLinear'}
        >>> torch.allclose(model(x), expected, atol=1e-5)
        True
        >>> rebuilt = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3), torch.nn.ReLU(), torch.nn.Linear(6, 2))
        >>> _ = sk.convert(rebuilt, report)
        >>> rebuilt.load_state_dict(model.state_dict())
        <All keys matched successfully>
    """
    for name, value in (("modes", modes), ("boundary", boundary)):
        if value is not None and to != "sonic":
            raise ValueError(f'{name} must be None unless to is "sonic"; got {value!r}')
    if isinstance(to, Report | Mapping):
        if include is not None:
            raise ValueError(f"include must be None if to is a report; got {include!r}")
        return _apply_report(model, to.to_dict() if isinstance(to, Report) else to)
    check_choice("to", to, _CONVERSIONS)
    layers, report = _select_layers(model, include), _start_report(to, modes, boundary)
    owner_counts = _count_parameter_owners(model)
    for name, layer in layers.items():
        reason = _get_common_skip_reason(layer, owner_counts) or (
            get_sonic_skip_reason(layer) if to == "sonic" else _get_sine_skip_reason(layer, to)
        )
        if reason:
            report.skipped[name] = reason
        else:
            report.changed[name] = _convert_layer(layer, report)
    if report.changed:
        report.note = _describe_outcome(report)
    return report


def fold(model: nn.Module) -> Report:
    """Convert a model's sine layers to their base classes in place, which removes the cost of the sine.

    The model's function is preserved. Each layer stores its current effective weight:

        weight[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])

    A `SinConvBlock2d` becomes a `torch.nn.Sequential`, and SONIC layers are not changed. A model from
    `convert` gets its original state dict keys back.

    Args:
        model: The module to fold. It may itself be a single layer.

    Returns:
        A report whose `changed` and `skipped` dictionaries map layer names to the change or the reason.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> model = torch.nn.Sequential(sk.SinLinear(4, 2, tunable=True))
        >>> sk.fold(model).changed
        {'0': 'SinLinear → Linear'}
        >>> list(model.state_dict())
        ['0.weight', '0.bias']
    """
    report = Report()
    for name, layer in _get_named_modules(model).items():
        if isinstance(layer, SineLayer) and any(
            type(tensor) is not nn.Parameter for tensor in layer.sine_params.tensors if tensor is not None
        ):
            report.skipped[name] = _NOT_A_PARAMETER_REASON
        elif type(layer) in _FOLDED_CLASSES:
            folded_class = _FOLDED_CLASSES[type(layer)]
            report.changed[name] = f"{type(layer).__name__} → {folded_class.__name__}"
            if isinstance(layer, SineLayer):
                layer._remove_parametrization()
            layer.__class__ = folded_class
        elif isinstance(layer, SineLayer | SinConvBlock2d):
            report.skipped[name] = _get_subclass_reason(layer)
    return report


def _apply_report(model: nn.Module, saved_report: Mapping[str, Any]) -> Report:
    """Convert the layers that `saved_report` lists as changed, after checking that all of them can be."""
    to, changes = saved_report.get("to"), saved_report.get("changed")
    if to not in _CONVERSIONS or not isinstance(changes, Mapping):
        raise ValueError(f"to must be a report of convert, with the entries to and changed; got to={to!r}")
    layers, owner_counts = _get_named_modules(model), _count_parameter_owners(model)
    for name, change in changes.items():
        layer, expected_class_name = layers.get(name), change.partition(" → ")[0]
        reason: str | None
        if layer is None:
            reason = "the model has no such layer"
        elif type(layer).__name__ != expected_class_name:
            reason = f"it is a {type(layer).__name__}, not a {expected_class_name}"
        else:
            reason = _get_common_skip_reason(layer, owner_counts) or (
                get_sonic_skip_reason(layer) if to == "sonic" else None
            )
        if reason:
            raise ValueError(f"the report cannot be applied to {name or _ROOT_LABEL}: {reason}")
    report = _start_report(to, saved_report.get("modes"), saved_report.get("boundary"))
    report.skipped = dict(saved_report.get("skipped", {}))
    has_changed_values = False
    for name in changes:
        layer = layers[name]
        if to != "sonic" and _get_sine_skip_reason(layer, to):
            weight = layer.weight.detach().nan_to_num().clamp(-MAX_FIXED_SINE_WEIGHT, MAX_FIXED_SINE_WEIGHT)
            layer.weight, has_changed_values = nn.Parameter(weight, layer.weight.requires_grad), True
        report.changed[name] = _convert_layer(layer, report)
    if has_changed_values:
        report.note = "Some weights were clamped or have no values, so load a state dict."
    elif report.changed:
        report.note = _describe_outcome(report)
    return report


def _start_report(to: str, modes: int | None, boundary: str | None) -> Report:
    """Validate the options of a conversion, and return a report with them and no layers."""
    if to != "sonic":
        return Report(to=to)
    boundary = check_choice("boundary", "circular" if boundary is None else boundary, BOUNDARIES)
    return Report(to=to, modes=None if modes is None else check_integer("modes", modes), boundary=boundary)


def _describe_outcome(report: Report) -> str:
    if report.to == "sonic":
        return f"The SONIC layers start untrained, with the {report.boundary} boundary."
    return "The model's function is unchanged."


def _convert_layer(layer: nn.Module, report: Report) -> str:
    """Convert `layer` in place with the options of `report`, and return its old and new class."""
    old_class_name = type(layer).__name__
    if report.boundary:
        return f"{old_class_name} → {convert_to_sonic(layer, report.modes, report.boundary)}"
    return f"{old_class_name} → {_convert_to_sine(layer, report.to == 'tunable')}"


def _count_parameter_owners(model: nn.Module) -> collections.Counter[int]:
    """Map the `id` of each parameter to the number of modules that hold it."""
    return collections.Counter(
        id(parameter) for module in model.modules() for parameter in module._parameters.values()
    )


def _get_named_modules(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return dict(model.named_modules())


def _is_conversion_candidate(module: nn.Module) -> bool:
    """Return whether `module` has a weight matrix, so that the report must list it as changed or skipped."""
    if isinstance(module, nn.modules.conv._ConvNd | nn.Linear | nn.MultiheadAttention | nn.RNNBase | Capsule):
        return True
    weight = module._parameters.get("weight")
    return (
        weight is not None
        and not nn.parameter.is_lazy(weight)
        and weight.ndim > 1
        and not isinstance(module, nn.Embedding | nn.LayerNorm)
    )


def _select_layers(model: nn.Module, include: LayerFilter | None) -> dict[str, Any]:
    """Return the conversion candidates that `include` matches, by name and in the model's order."""
    layers = {
        name: module for name, module in _get_named_modules(model).items() if _is_conversion_candidate(module)
    }
    if include is None:
        return layers
    if callable(include):
        return {name: layer for name, layer in layers.items() if include(name, layer)}
    selected_names = set()
    for pattern in [include] if isinstance(include, str) else include:
        if not isinstance(pattern, str):
            raise TypeError(
                "include must be a pattern, an iterable of patterns or a function; "
                f"got an element of type {type(pattern).__name__}"
            )
        # A pattern may match any dotted prefix of a name, which is the name of a parent module.
        matching_names = [
            name
            for name in layers
            if fnmatch.filter(itertools.accumulate(name.split("."), "{}.{}".format), pattern)
        ]
        if not matching_names:
            raise ValueError(
                f"include must match a layer, such as {', '.join(list(layers)[:3])}; got {pattern!r}"
            )
        selected_names.update(matching_names)
    return {name: layer for name, layer in layers.items() if name in selected_names}


def _get_subclass_reason(layer: nn.Module) -> str:
    return f"{type(layer).__name__} is a subclass, whose methods would be lost"


def _get_common_skip_reason(layer: Any, owner_counts: collections.Counter[int]) -> str | None:
    """Return why no conversion applies to `layer`, or None. See `_count_parameter_owners` for the counts."""
    class_name = type(layer).__name__
    if isinstance(layer, SineLayer):
        return "it is already a sine layer"
    if isinstance(layer, nn.MultiheadAttention) or class_name == "NonDynamicallyQuantizableLinear":
        return "torch's attention reads its projection weights directly"
    if type(layer) not in _SINE_CLASSES:
        is_subclass = isinstance(layer, tuple(_SINE_CLASSES))
        return _get_subclass_reason(layer) if is_subclass else f"{class_name} is not supported"
    if "forward" in vars(layer):
        return "its forward method has been replaced"
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter:
        return _NOT_A_PARAMETER_REASON
    if owner_counts[id(weight)] > 1:
        return "its weight is tied to another module's"
    if weight.dtype not in OUTPUT_TOLERANCE or weight.numel() == 0:
        return f"its weight has an unsupported dtype or is empty: {weight.dtype}, shape {tuple(weight.shape)}"
    return None


def _get_sine_skip_reason(layer: Any, to: str) -> str | None:
    if layer.weight.is_meta:
        return "its weight is on the meta device, and has no values"
    max_magnitude = layer.weight.detach().abs().max()
    if not (2 * max_magnitude).isfinite():
        return f"max|weight| is {max_magnitude:g}, which gives a non-finite amplitude"
    if to == "sin" and max_magnitude > MAX_FIXED_SINE_WEIGHT:
        return (
            f'max|weight| is {max_magnitude:.3g}, above the limit of {MAX_FIXED_SINE_WEIGHT} for to="sin"; '
            'to="tunable" has no limit'
        )
    return None


def _convert_to_sine(layer: Any, tunable: bool) -> str:
    """Convert `layer` in place, and return its description for the report."""
    amplitude = (2 * layer.weight.detach().abs().flatten(1).amax(1)).clamp(min=1) if tunable else None
    layer.__class__ = _SINE_CLASSES[type(layer)]
    layer._parametrize_weight(tunable, "sin", amplitude)
    return f"{'tunable ' * tunable}{type(layer).__name__}"
