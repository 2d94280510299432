import importlib.util
import signal

import numpy as np
import pytest

from sinbasis.cli import PACKAGES_BY_EXTRA

# These test modules need the optional extras. The others run without them.
if not all(map(importlib.util.find_spec, " ".join(PACKAGES_BY_EXTRA.values()).split())):
    names = "data", "transforms", "leakage", "new_data", "training", "evaluation", "prediction", "export"
    names += "studies", "released_runs", "run_safety", "resolution", "*_files"
    collect_ignore_glob = ["segmentation", *(f"test_{name}.py" for name in names)]


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise KeyboardInterrupt, also in a background job, which inherits SIG_IGN."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def write_tone(tmp_path):
    """A function that writes a sine tone to an audio file in `tmp_path`, and returns its path."""
    import soundfile

    def write_file(name, hertz=467, seconds=0.3, rate=8000, channels=1, level=0.5, **options):
        waveform = level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)
        soundfile.write(tmp_path / name, np.tile(waveform[:, None], channels), rate, **options)
        return tmp_path / name

    return write_file


@pytest.fixture
def manifest(tmp_path, write_tone):
    """A manifest of low and high tones: eight of each in the training split, and two in the test split."""
    lines = ["path,label,split"]
    for label, hertz in (("low", 300), ("high", 2000)):
        for index in range(10):
            write_tone(f"{label}{index}.wav", hertz + 10 * index, 0.2 + index / 100)
            lines.append(f"{label}{index}.wav,{label},{'test' if index in (3, 6) else 'train'}")
    (tmp_path / "clips.csv").write_text("\n".join(lines))
    return tmp_path / "clips.csv"


def make_gaussian_peak(axis, center):
    """Return a Gaussian peak at `center`, sampled on `axis`."""
    return np.exp(-(((axis - center) / 40) ** 2))


@pytest.fixture(scope="session")
def spectra_run(tmp_path_factory):
    """A regressor of a spectrum's peak position, as three targets: as is, plus 1e12, and times 1e-9."""
    import sinbasis

    directory, axis = tmp_path_factory.mktemp("spectra"), np.linspace(1000, 400, 32)
    rows = [["position", "hertz", "meters", *axis]]
    centers = np.random.default_rng(0).uniform(500, 900, 160)
    rows += [[center, 1e12 + center, 1e-9 * center, *make_gaussian_peak(axis, center)] for center in centers]
    (directory / "table.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINBASIS_CACHE", str(directory))
        sinbasis.train(
            model="sin-cnn", data=directory / "table.csv", out=directory / "run", width=8, epochs=15
        )
    return directory / "run"


@pytest.fixture(scope="session")
def images_run(tmp_path_factory):
    """A classifier of striped images, whose class names a spreadsheet or a plot would parse as formulas."""
    from PIL import Image

    import sinbasis

    directory, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for rotation_count, label in enumerate(["=1+1", "$x^$"]):
        (directory / "data" / label).mkdir(parents=True)
        for index in range(20):
            image = 128 + 60 * np.cos(np.arange(12) + index) + generator.normal(0, 10, (12, 12))
            Image.fromarray(np.rot90(image, rotation_count).astype(np.uint8)).save(
                directory / "data" / label / f"{index}.png"
            )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINBASIS_CACHE", str(directory))
        sinbasis.train(model="cnn", data=directory / "data", out=directory / "run", width=4, epochs=20)
    return directory / "run"
