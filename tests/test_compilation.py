"""Compiles every Triton kernel for real GPU architectures. Triton raises if shared memory is exceeded."""

import functools
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from sinbasis.profiling.catalogue import KINDS
from sinbasis_kernels.runtime.backends import NEWEST_TESTED_VERSIONS, get_triton_version, parse_version

from .harness.tuning_cases import REDUNDANT_CANDIDATES, TUNING_CASES

pytestmark = pytest.mark.triton
# The name prefixes of the kernels that multiply matrices.
MATMUL_KERNEL_PREFIXES = ("_mix", "_plane", "_slice", "_axis", "_conv", "_linear", "_routing", "_votes")
BENCHMARK_SHAPES = [
    pytest.param(kind, shape, marks=[pytest.mark.slow] * (index > 0))
    for kind in KINDS
    if not kind.endswith("-model") and not kind.startswith("sonic-block")
    for index, shape in enumerate(KINDS[kind].shapes)
]

# The allowed launch counts of a forward and a backward pass, for each workload kind.
SINE_LAUNCH_COUNTS = {
    "sine": (2, 5),
    "sine-1d": (5,),
    "sine-depthwise": (4,),
    "sine-block": (8, 9),
    "sine-linear": (3, 4),
    "sine-capsule": (14,),
}


LEGACY_HOPPER = "90-legacy"  # compute capability 9.0 with a ptxas before 13.3, and so with mma.sync


def pytest_generate_tests(metafunc):
    thorough = metafunc.config.getoption("thorough")
    archs = metafunc.config.getoption("archs").split(",")
    all_plane_sizes = [(height, width) for height in (9, 30, 50, 99) for width in (12, 17, 64, 120)]
    choices = {
        "target": ["80", "89", "90", LEGACY_HOPPER, "100", "120"] if thorough else archs,
        "dtype": [torch.bfloat16, torch.float32] + [torch.float16] * thorough,
        "channels_last": [False] + [True] * thorough,
        "tuning_dtype": [torch.bfloat16] + [torch.float32] * thorough,
        "plane_size": all_plane_sizes if thorough else [(99, 12)],
    }
    for name in sorted(choices.keys() & metafunc.fixturenames):
        metafunc.parametrize(name, choices[name], ids=str)


@functools.cache
def find_ptxas(has_wgmma):
    """Return a ptxas of 13.3 or later, or an earlier one, from Triton or the nvidia-cuda-nvcc package."""
    import triton

    site_directory = Path(triton.__file__).parent.parent
    for pattern in ("triton/backends/nvidia/bin/ptxas*", "nvidia/cu*/bin/ptxas"):
        for path in map(str, sorted(site_directory.glob(pattern))):
            if (parse_version(triton.knobs.NvidiaTool.from_path(path).version) >= (13, 3)) == has_wgmma:
                return path
    pytest.skip(f"needs a ptxas {'of 13.3 or later' if has_wgmma else 'before 13.3'}")


def call_in_worker(name, *arguments):
    return pkgutil.resolve_name(f"tests.harness.dry_run:{name}")(*arguments)


@pytest.fixture(scope="module")
def dry_run():
    """Call into `harness.dry_run` by name, in a worker with the target's ptxas and no interpreter."""
    pools = {}

    def call_dry_run(name, target, *arguments):
        ptxas = find_ptxas(has_wgmma=target == "90") if target.startswith("90") else None
        if ptxas not in pools:
            # Import dry_run first, because it must disable the interpreter before Triton is imported.
            initializer = pkgutil.resolve_name, ("tests.harness.dry_run",)
            pools[ptxas] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), *initializer)
            pools[ptxas].submit(call_in_worker, "select_hopper_ptxas", ptxas).result()
        arch = int(target.removesuffix("-legacy"))
        return pools[ptxas].submit(call_in_worker, name, arch, *arguments).result()

    yield call_dry_run
    for pool in pools.values():
        pool.shutdown()


@pytest.mark.parametrize(("kind", "shape"), BENCHMARK_SHAPES, ids=str)
def test_kernels_on_benchmark_shapes_compile_without_spills(
    dry_run, kind, shape, dtype, channels_last, target
):
    launches = dry_run("compile_workload", target, kind, shape, dtype, channels_last)
    assert len(launches) >= 2
    if "sine" in kind:
        # A convolution's input gradient takes two launches for each chunk of samples.
        repeated_launch_count = 2 * max(0, sum(launch.name == "_fold_kernel" for launch in launches) - 1)
        assert len(launches) - repeated_launch_count in SINE_LAUNCH_COUNTS[kind.removeprefix("tunable-")]
    elif kind == "sonic" and (shape[-1] <= 64 or (target == "90" and dtype != torch.float32)):
        assert len(launches) == 9
    assert [(launch.name, launch.spill_bytes) for launch in launches if launch.spill_bytes] == []
    for launch in launches:
        if launch.name.startswith(MATMUL_KERNEL_PREFIXES):
            assert launch.uses_tensor_cores, f"{launch.name} doesn't use the tensor cores"
    assert target == "90" or not any(launch.count_instructions("HGMMA") for launch in launches)


# Sizes that the tiles were not tuned for: partly filled tiles, rectangles, and rows of every alignment.
UNTUNED_SHAPES = [
    ("sonic", (16, 96, 48, 60)),
    ("sonic", (6, 48, 10, 72, 90)),
    ("sonic", (8, 40, 20, 31, 33)),
    ("sonic", (8, 200, 24, 100, 50)),
    ("sonic", (4, 24, 12, 127, 125)),
    ("sonic-3d", (2, 24, 6, 18, 50, 45)),
    ("sonic-3d", (1, 48, 32, 90, 100, 70)),
    ("sonic-1d", (6, 40, 10, 300)),
    ("global-filter", (6, 72, 30, 36)),
    ("tunable-sine", (6, 8, 40, 5, 2, 70, 90)),
    ("sine-block", (12, 2, 24, 60, 90)),
]
# A 128×128 tile fills the registers, so rows that allow only 2- or 4-byte accesses spill some addresses.
# The planner's other method doesn't spill, but moves more bytes.
UNALIGNED_TILE_SPILL_BYTES = {"_plane_kernel": 112, "_slice_dft_kernel": 16}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shape"), UNTUNED_SHAPES, ids=str)
def test_kernels_on_untuned_shapes_compile_without_spills(dry_run, kind, shape, dtype, target):
    launches = dry_run("compile_workload", target, kind, shape, dtype, False)
    assert len(launches) >= 2
    is_largest_tile = target == "90" and min(shape[-2:]) > 64 and shape[-1] % 4 != 0
    max_spill_bytes = UNALIGNED_TILE_SPILL_BYTES if is_largest_tile else {}
    assert [(x.name, x.spill_bytes) for x in launches if x.spill_bytes > max_spill_bytes.get(x.name, 0)] == []


# A block has a dozen kernels besides the core's, so these few cases cover its smallest and largest tiles.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "precision", "is_channels_last"),
    [
        ("sonic-block", (32, 64, 12, 128), torch.bfloat16, False),
        ("sonic-block-3d", (2, 16, 12, 128), torch.bfloat16, False),
        ("sonic-block", (8, 128, 64, 56), torch.float16, True),
        ("sonic-block", (8, 72, 20, 31, 33), torch.float32, False),
    ],
    ids=str,
)
def test_sonic_block_kernels_compile_without_spills(
    dry_run, kind, shape, precision, is_channels_last, target
):
    launches = dry_run("compile_workload", target, kind, shape, precision, is_channels_last)
    assert [(launch.name, launch.spill_bytes) for launch in launches if launch.spill_bytes] == []
    assert all(launch.uses_tensor_cores for launch in launches if launch.name.startswith("_mix"))


def test_legacy_ptxas_leaves_wgmma_to_other_triton_kernels(dry_run):
    *own_launches, foreign_launch = dry_run("launch_layer_and_foreign_kernel", LEGACY_HOPPER)
    assert [launch.count_instructions("HGMMA") for launch in own_launches] == [0, 0, 0]
    assert all(launch.count_instructions("HMMA") for launch in own_launches)
    assert foreign_launch.count_instructions("HGMMA")


@pytest.mark.parametrize(
    ("kind", "size"), [("sonic", 56), ("sonic", 128), ("sonic-3d", 128), ("sonic-large", 256)]
)
def test_matmul_kernels_on_hopper_use_wgmma_and_vectorized_accesses(dry_run, kind, size):
    shape = next(shape for shape in KINDS[kind].shapes if shape[-1] == size)
    for launch in dry_run("compile_workload", "90", kind, shape, torch.bfloat16, False):
        if launch.name.startswith(MATMUL_KERNEL_PREFIXES):
            assert launch.count_instructions("HGMMA")
            assert launch.count_instructions(r"LDG.*\.128")
            assert launch.count_instructions(r"STG.*\.128")
            assert launch.program_count >= 132


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sonic-3d", "sonic-1d"])
def test_matmul_kernels_on_volumes_and_signals_occupy_every_sm(dry_run, kind, dtype):
    for shape in KINDS[kind].shapes:
        launches = dry_run("compile_workload", "90", kind, shape, dtype, False)
        matmul_launches = [launch for launch in launches if launch.name.startswith(MATMUL_KERNEL_PREFIXES)]
        assert min(launch.program_count for launch in matmul_launches) >= 132


EDGE_CASES = {
    "256 channels and 64 modes": ("Sonic2d", (256, 256), {"modes": 64}, (2, 256, 64, 64), torch.float32),
    "all sizes 1": ("Sonic2d", (1, 1), {"modes": 1, "diffusion": False}, (1, 1, 1, 1), torch.float16),
    "stride and zero padding": (
        "Sonic2d",
        (3, 3),
        {"stride": (2, 3), "boundary": "zeros", "depthwise": True},
        (2, 3, 7, 31),
        torch.float16,
    ),
    "a batch of 70,000": ("Sonic2d", (4, 4), {"depthwise": True}, (70000, 4, 33, 8), torch.bfloat16),
    "a strided volume with zero padding": (
        "Sonic3d",
        (3, 3),
        {"stride": 2, "boundary": "zeros", "depthwise": True},
        (2, 3, 50, 9, 30),
        torch.float16,
    ),
    "a volume with 64-bit offsets": ("Sonic3d", (32, 32), {}, (1, 32, 416, 416, 416), torch.bfloat16),
    "a SONIC block with all sizes 1": ("SonicBlock1d", (1, 1), {"modes": 1}, (1, 1, 1), torch.float32),
    "a SONIC block with 64-bit offsets": (
        "SonicBlock3d",
        (32, 32),
        {"activation": "gelu", "shortcut": "identity"},
        (1, 32, 416, 416, 416),
        torch.bfloat16,
    ),
    "a batch of 70,000 signals": ("Sonic1d", (1, 1), {"depthwise": True}, (70000, 1, 33), torch.bfloat16),
    "both mixers on a spectrum with 64-bit offsets": (
        "Sonic1d",
        (20, 31),
        {"modes": 32},
        (1000, 20, 65536),
        torch.float16,
    ),
    "a convolution with all sizes 1": (
        "SinConv2d",
        (1, 1, 1),
        {"basis": "identity", "bias": False},
        (1, 1, 1, 1),
        torch.float32,
    ),
    "the widest fused convolution": (
        "SinConv2d",
        (16, 256, 4),
        {"padding": 1, "basis": "cos"},
        (2, 16, 9, 9),
        torch.float32,
    ),
    "a convolution with 64-bit offsets": (
        "SinConv2d",
        (3, 32, 3),
        {"dilation": 2},
        (70000, 3, 64, 64),
        torch.float16,
    ),
    "a kernel of 21x8": ("SinConv2d", (1, 64, (21, 8)), {"tunable": True}, (8, 1, 98, 40), torch.float32),
    "a depthwise signal": (
        "SinConv1d",
        (3, 3, 127, 2),
        {"groups": 3, "bias": False},
        (1, 3, 999),
        torch.float16,
    ),
    "a linear layer with all sizes 1": ("SinLinear", (1, 1), {"tunable": True}, (1, 1), torch.float32),
    "a block with all sizes 1": ("SinConvBlock2d", (1, 1, 1), {"pool": 1}, (2, 1, 1, 1), torch.float32),
    "a block with 64-bit offsets": (
        "SinConvBlock2d",
        (3, 32),
        {"pool": 3},
        (2, 3, 1024, 40000),
        torch.float16,
    ),
    "capsules with all sizes 1": ("SinCapsule", (1, 1, 1, 1), {"iterations": 1}, (1, 1, 1), torch.float32),
    "the largest capsules": ("SinCapsule", (9, 16, 32, 16), {}, (3, 9, 16), torch.float32),
    "the longest input capsules": ("SinCapsule", (9, 256, 2, 16), {}, (3, 9, 256), torch.float32),
    "a depthwise layer with all sizes 1": (
        "SinConv3d",
        (2, 2, 1),
        {"groups": 2},
        (1, 2, 1, 1, 1),
        torch.float32,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EDGE_CASES.values(), ids=EDGE_CASES.keys())
def test_kernels_on_edge_cases_compile(dry_run, case, target):
    assert len(dry_run("compile_layer", target, *case)) >= 3


@pytest.mark.parametrize("precision", [torch.float16, torch.float32], ids=str)
def test_plane_kernel_for_every_tile_size_compiles_where_it_fits(dry_run, plane_size, precision, target):
    case = "Sonic2d", (2, 2), {"depthwise": True}, (3, 2, *plane_size), precision
    fits_on_chip = max(plane_size) <= 64 or (target == "90" and precision == torch.float16)
    assert (dry_run("compile_layer", target, *case)[0].name == "_plane_kernel") == fits_on_chip


@pytest.mark.slow
def test_mix_kernel_with_64_bit_offsets_launches_one_program_per_tile(dry_run):
    in_mix_launch, *_ = dry_run("compile_layer", "90", *EDGE_CASES["a volume with 64-bit offsets"])
    assert in_mix_launch.program_count == 416**3 // 128


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNING_CASES)
def test_tuning_candidates_on_small_shapes_compile(dry_run, name, tuning_dtype, target, request):
    is_thorough = request.config.getoption("thorough")
    is_older_triton = parse_version(get_triton_version()) < NEWEST_TESTED_VERSIONS["triton"]
    if not is_thorough and (target == LEGACY_HOPPER or is_older_triton or "signal" in name):
        pytest.skip("needs --thorough")
    omitted_pattern = None if is_thorough else REDUNDANT_CANDIDATES.get(name)
    launches = dry_run("launch_case_candidates", target, name, tuning_dtype, omitted_pattern)
    assert any(config for _, config in launches)
    assert {key: error for key, error in launches.items() if isinstance(error, str)} == {}


@pytest.mark.skipif("not config.getoption('thorough')", reason="needs --thorough")
@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.endswith("-model")])
def test_tuning_candidates_on_benchmark_shapes_compile_or_exceed_shared_memory(
    dry_run, kind, tuning_dtype, target
):
    launches = dry_run("launch_workload_candidates", target, kind, KINDS[kind].shapes[0], tuning_dtype)
    errors = {key: error for key, error in launches.items() if isinstance(error, str)}
    assert len(errors) < len(launches) / 2
    assert all(config and error.startswith("OutOfResources") for (_, config), error in errors.items())


@pytest.mark.slow
def test_tuning_candidates_for_whole_planes_at_batch_2_include_one_that_occupies_every_sm(dry_run):
    program_counts = dry_run("count_core_programs", "90", (2, 12, 128, 128))
    assert program_counts[""] == [24, 24]
    assert min(program_counts["a pass along each axis, tiles ×0.5"]) >= 132


def test_compile_in_parallel_launches_nothing_and_defers_errors(dry_run):
    threads, launch_counts, error = dry_run("compile_valid_and_invalid_kernel", "90")
    assert len(threads) == 1  # The launch of the valid kernel found it compiled.
    assert threads[0].startswith("ThreadPoolExecutor")
    assert launch_counts == [0, 1]
    assert "power of 2" in error


def test_launch_plan_without_hooks_launches_the_binary(dry_run):
    assert dry_run("count_replayed_launches_without_hooks", "90") == 1


def test_launch_plan_on_newer_triton_launches_the_same_binary_through_the_public_api(dry_run):
    direct_launch, replayed_launch = dry_run("launch_directly_and_from_plan_on_newer_triton", LEGACY_HOPPER)
    assert replayed_launch == direct_launch


def test_kernels_on_many_widths_share_few_binaries(dry_run):
    """The plane kernel has one binary for each vector width (1, 2, 4 or 8), and each mixer has one."""
    assert dry_run("count_binaries_for_widths", "90", range(17, 33)) <= 6
