"""The layers with torch's features: autograd, compile, export, autocast and serialization."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sinbasis_kernels as sk
from sinbasis.profiling import baselines

from ..harness.compare import DEVICE, TOLERANCES, assert_close, deterministic_mode, randn, to_channels_last


class GlobalMaxPoolHead(torch.nn.Module):
    """Applies a linear or capsule layer to the spatial maxima of an image's four channels."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.shape = layer, (2, 2) if isinstance(layer, sk.Capsule) else (4,)

    def forward(self, x):
        return self.layer(x.amax((-2, -1)).unflatten(-1, self.shape))


LAYERS = {
    "sonic": lambda **factory: sk.Sonic2d(4, 3, modes=2, **factory),
    "sonic depthwise": lambda **factory: sk.Sonic2d(
        4, 4, depthwise=True, diffusion=False, stride=2, **factory
    ),
    "sonic with many modes": lambda **factory: sk.Sonic2d(4, 1, modes=12, **factory),
    "sonic block": lambda **factory: sk.SonicBlock2d(4, 6, modes=2, activation="leaky_relu", **factory),
    "fused sine": lambda **factory: sk.SinConv2d(4, 3, 3, padding=1, tunable=True, **factory),
    "dense sine": lambda **factory: sk.SinConv2d(4, 2, 3, padding=1, groups=2, tunable=True, **factory),
    "depthwise sine": lambda **factory: sk.SinConv2d(4, 4, 3, padding=1, groups=4, tunable=True, **factory),
    "small fan-in block": lambda **factory: sk.SinConvBlock2d(4, 3, (1, 3), tunable=True, **factory).eval(),
    "dense block": lambda **factory: sk.SinConvBlock2d(4, 3, **factory).eval(),
    "sine linear": lambda **factory: GlobalMaxPoolHead(sk.SinLinear(4, 3, tunable=True, **factory)),
    "sine capsule": lambda **factory: GlobalMaxPoolHead(
        sk.SinCapsule(2, 2, 3, 2, iterations=2, tunable=True, **factory)
    ),
}


@pytest.fixture(params=LAYERS)
def make_layer(request):
    return LAYERS[request.param]


@pytest.fixture
def layer(make_layer):
    return make_layer(device=DEVICE)


@pytest.fixture
def x():
    return randn(2, 4, 6, 5).requires_grad_()


def run_forward_backward(function, layer, x):
    """Return function(x), and the gradients of the input and every parameter."""
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])


def assert_all_close(results, expected, tolerance=2e-4):
    for index, pair in enumerate(zip(results, expected, strict=True)):
        assert_close(*pair, tolerance, f"result {index}")


def compute_expected(layer, x):
    """Return the output and gradients of the layer's float64 reference."""
    reference_model = baselines.make_reference_model(layer)
    return run_forward_backward(reference_model, reference_model, x.detach().double().requires_grad_())


def test_layer_matches_reference(backend, layer, x):
    assert_all_close(run_forward_backward(layer, layer, x), compute_expected(layer, x))


def test_layer_in_float64_passes_gradcheck(make_layer):
    layer = make_layer(device=DEVICE, dtype=torch.float64)
    names = [name for name, _ in layer.named_parameters()]

    def call_layer(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    inputs = randn(1, 4, 3, 4, dtype=torch.float64).requires_grad_(), *layer.parameters()
    assert torch.autograd.gradcheck(
        call_layer, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(call_layer, inputs, fast_mode=True, nondet_tol=1e-12)


def test_layer_with_gradient_penalty_matches_reference(backend, layer, x):
    def compute_penalty_grads(module, x):
        (grad_x,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad_x.square().sum(), [x, *module.parameters()])

    assert_all_close(
        compute_penalty_grads(layer, x),
        compute_penalty_grads(baselines.make_reference_model(layer), x.double()),
    )


def test_layer_under_torch_func_and_forward_ad_matches_reference(backend, layer, x):
    reference_model, tangent = baselines.make_reference_model(layer), torch.randn_like(x)
    expected = torch.func.jvp(reference_model, (x.double(),), (tangent.double(),))[1]
    assert_close(torch.func.jvp(layer, (x,), (tangent,))[1], expected, 2e-5)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent, expected, 2e-5)
    per_sample_grads = torch.func.vmap(torch.func.grad(lambda sample: layer(sample).square().sum()))(x)
    assert_close(per_sample_grads, compute_expected(layer, x)[1], 2e-4)


def test_layer_backward_called_twice_is_bitwise_equal(backend, layer, x):
    with deterministic_mode():
        loss = layer(x).sum()  # The output's gradient then has strides of zero.
        first, second = (
            torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True) for _ in range(2)
        )
    assert all(map(torch.equal, first, second))
    reference_model = baselines.make_reference_model(layer)
    assert_close(first[0], torch.autograd.grad(reference_model(x.double()).sum(), x)[0], 2e-4)


@pytest.mark.parametrize(
    "view",
    [to_channels_last, lambda x: x.mT.contiguous().mT, lambda x: x.repeat(1, 1, 2, 2)[..., 6:, :5]],
    ids=["channels-last", "transposed", "slice"],
)
def test_layer_on_strided_input_matches_reference(backend, layer, x, view):
    assert_all_close(run_forward_backward(lambda x: layer(view(x)), layer, x), compute_expected(layer, x))


def test_layer_accepts_unbatched_input_and_empty_batch(backend, layer, x):
    y = layer(x)
    assert_close(layer(x[1]), y[1], 2e-5)
    empty_output, *grads = run_forward_backward(layer, layer, x[:0])
    assert empty_output.shape == (0, *y.shape[1:])
    assert not any(grad.any() for grad in grads)


def test_layer_without_input_gradient_computes_parameter_gradients(backend, layer, x):
    grads = torch.autograd.grad(layer(x.detach()).square().sum(), list(layer.parameters()))
    assert_all_close(grads, compute_expected(layer, x)[2:])


def test_layer_with_checkpointing_and_in_place_activation_gives_same_results(backend, layer, x):
    expected = run_forward_backward(lambda x: layer(x).relu(), layer, x)
    results = run_forward_backward(
        lambda x: checkpoint(lambda x: layer(x).relu_(), x, use_reentrant=False), layer, x
    )
    assert_all_close(results, expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_layer_under_autocast_or_cast_to_half_precision_matches_reference(backend, layer, x, dtype):
    x = x.detach().to(dtype).float().requires_grad_()
    with torch.autocast(DEVICE, dtype):
        results = run_forward_backward(layer, layer, x)
    assert [r.dtype for r in results[:3]] == [dtype, torch.float32, torch.float32]
    assert_all_close(results, compute_expected(layer, x), TOLERANCES[dtype][1])
    layer.to(dtype)
    assert_all_close(
        run_forward_backward(layer, layer, x.to(dtype)), compute_expected(layer, x), TOLERANCES[dtype][1]
    )


@torch._dynamo.config.patch(error_on_recompile=True)
def test_layer_under_compile_has_no_graph_break_or_recompile(backend, layer):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(5, 4, 6, 7), (3, 4, 9, 10)]:
        x = randn(*shape).requires_grad_()
        assert_all_close(run_forward_backward(compiled, layer, x), compute_expected(layer, x))
        if isinstance(layer, sk.Sonic2d | sk.SonicBlock2d):
            sk.set_spacing(layer, 0.5)
    if backend == "triton" or isinstance(layer, sk.Sonic2d | sk.SonicBlock2d):
        assert "torch.ops.sinbasis" in counter.graphs[-1].print_readable(print_output=False)


def test_layer_under_dispatch_mode_matches_reference(backend, layer, x):
    with FlopCounterMode(display=False):
        results = run_forward_backward(layer, layer, x.clone())
    assert_all_close(results, compute_expected(layer, x))


def test_layer_flop_count_matches_baseline(backend, layer, x):
    def count_flops(module, x):
        with FlopCounterMode(display=False) as counter:
            module(x.clone()).sum().backward()
        return counter.get_total_flops()

    if isinstance(layer, sk.Sonic2d):
        mode_count, channel_count = len(layer.raw_modes), (4 + layer.out_channels) * (not layer.depthwise)
        assert count_flops(layer, x) == 2 * mode_count * (
            3 * 2 * 30 * channel_count + 5 * round(2.5 * 30 * math.log2(30))
        )
    elif isinstance(layer, sk.SonicBlock2d):
        assert count_flops(layer, x) == count_flops(layer.filter, x) + count_flops(layer.shortcut, x)
    elif getattr(layer, "groups", 1) == 4 and backend == "triton":  # torch counts this backward as dense.
        assert count_flops(layer, x) == 3 * 2 * layer(x).numel() * 9
    else:
        has_routing = isinstance(getattr(layer, "layer", None), sk.Capsule)
        assert count_flops(layer, x) == pytest.approx(
            count_flops(baselines.make_plain_model(layer), x), rel=0.1 * has_routing
        )
        assert count_flops(layer, x) > count_flops(layer, x.detach())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter warns about the overflow.
def test_layer_with_grad_scaler_recovers_after_overflow(backend, layer, x):
    optimizer, scaler = (
        torch.optim.SGD(layer.parameters(), 0),
        torch.amp.GradScaler(DEVICE, 2.0**40, 2, 2.0**-36),
    )
    x = x.detach().half().float()
    for scale in (2.0**40, 16):
        assert scaler.get_scale() == scale
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = layer(x).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_all_close(
        [p.grad for p in layer.parameters()], compute_expected(layer, x)[2:], TOLERANCES[torch.float16][1]
    )


def test_conv_and_sonic_layers_under_inductor_match_reference(backend, x):
    torch.compiler.reset()
    other_layers = (
        sk.SinConv2d(4, 4, 1, groups=2),
        sk.Sonic2d(4, 4, depthwise=True),
        sk.SonicBlock2d(4, 4, modes=2),
        sk.Sonic2d(4, 1, modes=12),
    )
    model = torch.nn.Sequential(
        sk.SinConv2d(4, 4, 3, tunable=True), sk.Sonic2d(4, 4, modes=2), *other_layers
    ).to(DEVICE)
    x = to_channels_last(x)
    assert_all_close(
        run_forward_backward(torch.compile(model, fullgraph=True), model, x), compute_expected(model, x)
    )


def test_block_linear_and_capsule_layers_under_inductor_match_reference(backend):
    torch.compiler.reset()
    head = torch.nn.Flatten(2), sk.SinLinear(6, 4), sk.SinCapsule(3, 4, 2, 2)
    model = torch.nn.Sequential(sk.SinConvBlock2d(1, 4), sk.SinConvBlock2d(4, 3), *head).to(DEVICE)
    x, reference_model = randn(3, 1, 8, 12).requires_grad_(), baselines.make_reference_model(model)
    assert_all_close(
        run_forward_backward(torch.compile(model, fullgraph=True), model, x),
        run_forward_backward(reference_model, reference_model, x.double()),
    )
    for actual, expected in zip(model.buffers(), reference_model.buffers(), strict=True):
        assert_close(actual, expected, 2e-5)


def test_learned_spacing_under_inductor_matches_eager():
    """Inductor has produced wrong gradients for this model when its graph contained complex tensors."""
    torch.compiler.reset()
    model = torch.nn.ModuleList(
        [torch.nn.Conv2d(4, 4, 3), sk.Sonic2d(4, 4, modes=2), torch.nn.Conv2d(4, 4, 1)]
    )
    model.spacing = torch.nn.Parameter(torch.ones(2))

    def call_model(x):
        return model[2](model[1](model[0](x), model.spacing))

    model, x = model.to(DEVICE), randn(2, 4, 6, 5).requires_grad_()
    assert_all_close(
        run_forward_backward(torch.compile(call_model, fullgraph=True), model, x),
        run_forward_backward(call_model, model, x),
    )


def test_layer_export_contains_only_torch_ops(backend, layer, x):
    dynamic_axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    # torch 2.11 specializes an exported MaxPool2d on the parity of the width.
    width = 9 if isinstance(layer, sk.SinConvBlock2d) and torch.__version__ < "2.14" else 10
    program = torch.export.export(layer, (randn(3, 4, 8, width),), dynamic_shapes=(dynamic_axes,))
    assert not any("sinbasis" in str(node.target) for node in program.graph.nodes)
    x = randn(2, 4, 12, 7)
    assert_close(program.module()(x), baselines.make_reference_model(layer)(x.double()), 2e-5)


def test_layer_after_state_dict_deepcopy_or_pickle_gives_same_output(make_layer, layer, x):
    buffer = io.BytesIO()
    torch.save(layer.state_dict(), buffer)
    buffer.seek(0)
    loaded = make_layer(device="meta").to_empty(device=DEVICE)
    loaded.load_state_dict(torch.load(buffer, weights_only=True))
    for restored in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(restored(x), layer(x))


def test_layer_after_safetensors_round_trip_gives_same_output(make_layer, layer, x):
    safetensors, loaded = pytest.importorskip("safetensors.torch"), make_layer(device=DEVICE)
    loaded.load_state_dict(safetensors.load(safetensors.save(layer.state_dict())))
    assert torch.equal(loaded(x), layer(x))


def test_layer_after_in_place_update_uses_new_parameters(backend, layer, x):
    with torch.inference_mode():
        layer(x)
    for parameter in layer.parameters():
        parameter.data *= 1.5
    assert_all_close(run_forward_backward(layer, layer, x), compute_expected(layer, x))


@pytest.mark.gpu
def test_layer_in_cuda_graph_uses_new_parameters(backend, layer, x):
    from sinbasis.profiling.timing import capture_graph

    results = []
    replay = capture_graph(
        lambda: results.append([r.detach() for r in run_forward_backward(layer, layer, x)])
    )
    for parameter in layer.parameters():
        parameter.data *= 1.5
    replay()
    assert_all_close(results[-1], compute_expected(layer, x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layer_on_second_gpu_matches_reference(backend, layer, x):
    expected = compute_expected(layer, x)
    results = run_forward_backward(layer.to("cuda:1"), layer, x.to("cuda:1"))
    assert_all_close([r.to(DEVICE) for r in results], expected)
