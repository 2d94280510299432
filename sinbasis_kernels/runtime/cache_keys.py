"""The keys under which launch plans and backend selections are cached."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..utils.layout import is_channels_last
from ..utils.precision import get_conv_tf32, get_matmul_tf32
from ..utils.torch_internals import tree_leaves, tree_map_only

CallKey = tuple[Any, ...]


def make_call_key(function_key: Hashable, device: torch.device, arguments: tuple[Any, ...]) -> CallKey:
    """Return a key that two calls share only if they allocate and launch the same things."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    settings = device, get_matmul_tf32(), get_conv_tf32(), is_deterministic
    return function_key, settings, _make_arguments_key(arguments)


def _make_arguments_key(arguments: tuple[Any, ...]) -> CallKey:
    """This runs on every call, so it recurses only into tuples that start with a tensor."""
    key: list[Hashable] = []
    for value in arguments:
        if isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype, value.data_ptr() % 16))
        elif type(value) is list:
            key.append(tuple(value))
        elif isinstance(value, tuple) and isinstance(value[0], Tensor):
            key.append(_make_arguments_key(value))
        else:
            key.append(value)
    return tuple(key)


def get_shape_bucket(arguments: tuple[Any, ...], activation_count: int) -> str:
    """Return a description that calls with similar activations and the same other arguments share.

    The sizes of the first `activation_count` arguments are rounded up to powers of two, and keep the
    alignment that selects a kernel's vector width.
    """
    activations = [
        (x.dtype, [(n - 1).bit_length() for n in x.shape], math.gcd(x.shape[-1], 8), _get_plane_alignment(x))
        if isinstance(x, Tensor)
        else x
        for x in tree_leaves(arguments[:activation_count])
    ]
    parameters = tree_map_only(
        Tensor, lambda x: (x.dtype, *x.shape, is_channels_last(x)), arguments[activation_count:]
    )
    return repr((activations, parameters))


def _get_plane_alignment(x: Tensor) -> int:
    return math.gcd(math.prod(x.shape[2:]), 8)
