"""Launching a compiled Triton binary directly, as a launch plan does."""

from typing import Any

import triton

from ..runtime.launch_cache import BinaryLaunch


def has_launch_hook() -> bool:
    """Return whether Triton has a launch hook, which is a HookChain, a function or None."""
    knobs = triton.knobs.runtime
    enter_hook, exit_hook = knobs.launch_enter_hook, knobs.launch_exit_hook
    return bool(getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook))


def make_binary_launcher(binary: Any, program_count: int) -> BinaryLaunch:
    """Describe the call that `binary[program_count, 1, 1]` makes while no launch hook is set."""
    driver = triton.runtime.driver.active
    run_binary = binary.run  # This property loads the binary, which sets `binary.function`.
    return BinaryLaunch(
        run=run_binary,
        grid=(program_count, 1, 1),
        # The last three are the launch metadata, the enter hook and the exit hook.
        binary_arguments=(binary.function, binary.packed_metadata, None, None, None),
        get_stream=driver.get_current_stream,
        device_index=driver.get_current_device(),
        has_hook=has_launch_hook,
    )
