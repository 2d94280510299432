"""A trained run that the segmentation tests share."""

import pytest

import sinbasis

from .phantoms import write_dataset


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A SonicNet trained on the phantoms."""
    root = tmp_path_factory.mktemp("scans")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SINBASIS_CACHE", str(root))
        sinbasis.train(
            model="sonicnet", data=write_dataset(root), out=root / "run", width=4, epochs=1, lr=0.05
        )
    return root / "run"
