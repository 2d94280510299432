"""A mock of Triton's CUDA driver: the real launchers specialize and compile, but no kernel executes."""

import collections
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# The shared memory that one program may opt in to, for each compute capability.
MAX_SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


@dataclass
class Launch:
    """One kernel launch, with the resource usage and machine code of its binary."""

    name: str
    program_count: int
    register_count: int
    spill_bytes: int  # bytes of stack, excluding the 32 that an accurate sine reserves for range reduction
    shared_bytes: int
    uses_tensor_cores: bool
    cubin: bytes = field(repr=False)

    @functools.cached_property
    def opcode_counts(self):
        sass = _run_cubin_tool(triton.knobs.nvidia.nvdisasm, ["-c", "-ndf"], self.cubin)
        return collections.Counter(re.findall(r"\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", sass))

    def count_instructions(self, pattern):
        """Count the instructions whose opcode starts with a match of the regular expression `pattern`."""
        return sum(n for opcode, n in self.opcode_counts.items() if re.match(pattern, opcode))


class MockDriver:
    """Records each launch in `launched`, as (JIT function, binary's hash, program count)."""

    def __init__(self, arch):
        self.arch, self.launch_records = arch, []
        device_properties = {"max_shared_mem": MAX_SHARED_BYTES[arch], "multiprocessor_count": 132}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: device_properties,
            load_binary=lambda name, binary, shared, device: (name, name, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keys its caches on the device, so each architecture gets its own.

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def record_launch(x, y, z, *_):
            if x >= 2**31 or max(y, z) > 65535:
                raise ValueError(f"the grid {(x, y, z)} exceeds CUDA's limits")
            self.launch_records.append((source.fn, metadata.hash, x * y * z))

        return record_launch

    def get_launches(self):
        """Return a `Launch` for each recorded launch."""
        launches = []
        for function, binary_hash, program_count in self.launch_records:
            compiled_kernels = function.device_caches[self.arch][0].values()
            kernel = next(k for k in compiled_kernels if k.metadata.hash == binary_hash)
            launches.append(Launch(name=kernel.name, program_count=program_count, **_inspect_binary(kernel)))
        return launches


# One driver for each architecture, because a loaded binary keeps reporting to the driver that loaded it.
_get_driver = functools.cache(MockDriver)


def install_mock_driver(arch):
    """Activate and return the mock driver for compute capability `arch`, with no recorded launches."""
    driver = _get_driver(arch)
    driver.launch_records.clear()
    triton.runtime.driver.set_active(driver)
    return driver


def _run_cubin_tool(tool, options, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool.path, *options, file.name], text=True, stderr=subprocess.DEVNULL)


@functools.cache
def _inspect_binary(kernel):
    """Return the fields of `Launch` that depend only on the compiled kernel."""
    ptx, cubin = kernel.asm["ptx"], kernel.asm["cubin"]
    usage = _run_cubin_tool(triton.knobs.nvidia.cuobjdump, ["-res-usage"], cubin)
    register_count, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return dict(
        register_count=register_count,
        spill_bytes=max(0, stack_bytes - 32) if "__cudart_i2opi_f" in ptx else stack_bytes,
        shared_bytes=kernel.metadata.shared,
        uses_tensor_cores=bool(re.search(r"mma\.sync|wgmma\.|tcgen05\.mma", ptx)),
        cubin=cubin,
    )
