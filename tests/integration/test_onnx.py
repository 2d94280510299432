"""Layers exported to ONNX, and run in onnxruntime."""

import pytest
import torch
from torch import nn

import sinbasis_kernels as sk
from sinbasis.profiling import baselines

from ..harness.compare import assert_close

onnxruntime = pytest.importorskip("onnxruntime")

MODELS = {
    "sine": lambda: [
        sk.SinConv2d(2, 3, 3, padding=1, tunable=True),
        sk.SinConvBlock2d(3, 4, basis="cos"),
        sk.SinLinear(16, 2),
        nn.Flatten(1, 2),
        sk.SinCapsule(64, 2, 3, 4),
    ],
    "sonic": lambda: [
        sk.GlobalFilter2d(2, (32, 33)),
        sk.Sonic2d(2, 3, modes=4, stride=(2, 1), boundary="zeros"),
        sk.Sonic2d(3, 3, depthwise=True, diffusion=False),
        sk.SonicBlock2d(3, 4, modes=2),
    ],
}


def export_to_onnx(model, x, dynamic_axes=None):
    """Export `model` with the example input `x`, and return a function that runs it in onnxruntime."""
    program = torch.onnx.export(
        model.eval(), (x,), input_names=["x"], dynamic_shapes=(dynamic_axes,), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize("name", MODELS)
def test_onnx_export_with_static_shape_matches_reference(name):
    model, x = nn.Sequential(*MODELS[name]()), torch.randn(2, 2, 32, 33)
    assert_close(
        export_to_onnx(model, torch.randn_like(x))(x), baselines.make_reference_model(model)(x.double()), 2e-5
    )


@pytest.mark.slow
def test_onnx_export_of_dynamic_volume_with_stored_spacing_matches_reference():
    layer, x = sk.Sonic3d(2, 3, modes=2), torch.randn(3, 2, 4, 9, 6)
    sk.set_spacing(layer, (0.5, 1, 2))
    onnx_model = export_to_onnx(
        layer, torch.randn(2, 2, 5, 6, 7), dict.fromkeys((0, 2, 3, 4), torch.export.Dim.DYNAMIC)
    )
    assert_close(onnx_model(x), baselines.make_reference_model(layer)(x.double()), 2e-5)


def test_onnx_export_of_long_signal_matches_reference():
    layer, x = sk.Sonic1d(1, 1, modes=2, stride=3, boundary="zeros"), torch.randn(2, 1, 4096)
    assert_close(export_to_onnx(layer, x)(x), baselines.make_reference_model(layer)(x.double()), 2e-5)
