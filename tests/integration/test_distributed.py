"""DDP and FSDP2 on two CPU ranks give the same gradients as a single process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sinbasis_kernels as sk

from ..harness.compare import assert_close


def build_model_with_every_layer():
    return nn.Sequential(
        sk.SinConvBlock2d(1, 4, tunable=True).eval(),
        sk.SinConv2d(4, 3, 3, padding=1, tunable=True),
        sk.Sonic2d(3, 3, modes=5),
        sk.SonicBlock2d(3, 3, modes=2),
        sk.Sonic2d(3, 3, depthwise=True),
        sk.GlobalFilter2d(3, (4, 5)),
        nn.Flatten(2),
        sk.SinLinear(20, 4, tunable=True),
        sk.SinCapsule(3, 4, 2, 3, tunable=True),
    )


def build_sharded_model(model):
    """Return an FSDP2 copy of `model`, built on the meta device as large models are, and then loaded."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    with torch.device("meta"):
        meta_model = build_model_with_every_layer()
    mesh = init_device_mesh("cpu", (2,))
    for module in (*meta_model[:4], meta_model):
        fully_shard(module, mesh=mesh)
    set_model_state_dict(
        meta_model.to_empty(device="cpu"), model.state_dict(), options=StateDictOptions(full_state_dict=True)
    )
    return meta_model


def run_rank(rank, store_path):
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, x, grad_y = build_model_with_every_layer(), torch.randn(4, 1, 8, 10), torch.randn(4, 2, 3)
    parallel_models = [nn.parallel.DistributedDataParallel(copy.deepcopy(model)), build_sharded_model(model)]
    with sk.backend("torch"):  # the registered operators, which "auto" bypasses at this size
        (model(x) * grad_y).mean().backward()
        for parallel_model in parallel_models:
            for _ in range(2):  # DDP finds an unused parameter on the second step.
                parallel_model.zero_grad()
                (parallel_model(x[rank::2]) * grad_y[rank::2]).mean().backward()
            for actual, (name, expected) in zip(
                parallel_model.parameters(), model.named_parameters(), strict=True
            ):
                full_grad = getattr(actual.grad, "full_tensor", actual.grad.clone)()
                assert_close(full_grad, expected.grad, 2e-4, name)
        # DDP overwrites the buffers before the second forward pass. Batch norm would raise on that.
        sonic = sk.Sonic2d(1, 2, modes=2)
        ddp_sonic = nn.parallel.DistributedDataParallel(copy.deepcopy(sonic))
        for module in (sonic, ddp_sonic):
            (module(x[:2]) - module(x[2:])).square().mean().backward()
        assert_close(ddp_sonic.module.raw_modes.grad, sonic.raw_modes.grad, 2e-4)
    dist.barrier()
    # The wrappers keep gloo's threads alive, which can abort an interpreter that is shutting down.
    os._exit(0)


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks_match_single_process_gradients(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
