import pytest


@pytest.fixture(autouse=True)
def _fuse_small_inputs(monkeypatch):
    """Test the fused operator with the default backend too, which leaves small CPU inputs to the children."""
    monkeypatch.setattr("sinbasis_kernels.sonic_block.layers.MIN_FUSED_CPU_ELEMENTS", 0)
