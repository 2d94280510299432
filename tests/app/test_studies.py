"""`study`: its statistics, trial files and resuming, and that each experiment measures what it claims."""

import importlib
import inspect
import json
import math
import threading

import filelock
import numpy as np
import pytest
import tifffile
import torch

import sinbasis
import sinbasis_kernels as sk
from sinbasis import InputError, cli, config
from sinbasis.data.records import serialize_records
from sinbasis.studies import initialization, mixers, presets, summary
from sinbasis.studies.catalogue import STUDIES
from sinbasis.studies.experiments import digits, fringes, streaking
from sinbasis.training.module import DivergenceError, TrainingModule

DEFAULT_TASK_OPTIONS = dict(presets.TASK_OPTIONS)
DEFAULT_FAMILY_OVERRIDES = presets.FAMILY_OVERRIDES
TINY_OPTIONS = {
    "streaking": dict(samples=48, size=16, width=2, batch_size=16, epochs=2, disturbed=4, attacked=2),
    "digits": dict(width=2, epochs=1),
    "fringes": dict(samples=12, width=2, batch_size=4, epochs=1),
    "synthshape": dict(samples=10, tested=2, width=4, depth=1, modes=2, batch_size=2, epochs=1),
    "halligalli": dict(samples=12, tested=4, size=16, width=4, depth=1, modes=2, batch_size=4, epochs=1),
}


@pytest.fixture(autouse=True)
def tiny_preset(monkeypatch):
    """Shrink the small preset. The full one keeps its sizes."""
    for task, options in presets.TASK_OPTIONS.items():
        overrides = {
            name: (value, np.ravel(options[name])[-1].item()) for name, value in TINY_OPTIONS[task].items()
        }
        monkeypatch.setitem(presets.TASK_OPTIONS, task, options | overrides)
    monkeypatch.setattr(presets, "FAMILY_OVERRIDES", {})
    monkeypatch.setattr(fringes, "TEST_CROP_COUNT", 4)


@pytest.fixture
def two_arm_study(monkeypatch):
    """Reduce the streaking study to the baseline CNN and its identity control."""
    study = STUDIES["streaking"]
    monkeypatch.setitem(STUDIES, "streaking", study._replace(arms=study.arms[:2]))


@pytest.fixture
def scene_directory(tmp_path):
    """Phase ramps with an offset of 1000 in the last third of the columns, and missing data in one corner."""
    (directory := tmp_path / "scenes").mkdir()
    for index in range(3):
        phase = (1 + 0.1 * index) * np.arange(1, 103, dtype=np.float32) * np.ones((40, 1), np.float32)
        phase[:, 68:] += 1000
        phase[:4, :4] = 0
        tifffile.imwrite(directory / f"{index}_UNW.tif", phase)
    tifffile.imwrite(directory / "0_coherence.tif", np.ones((3, 3), np.float32))
    return directory


@pytest.fixture
def speaker_manifest(manifest):
    """The manifest of tones, with a column that assigns them to the speakers a, b and c."""
    header, *rows = manifest.read_text().splitlines()
    rows = [f"{row},{'abc'[index % 3]}" for index, row in enumerate(rows)]
    manifest.write_text("\n".join([f"{header},speaker", *rows]))
    return manifest


@pytest.fixture
def mock_trial_calls(monkeypatch):
    """Replace the streaking trials with a mock, and return the (model, seed) of each call."""
    calls = []

    def run_trial(trial_config, **_):
        calls.append((trial_config.model, trial_config.seed))
        if (trial_config.model, trial_config.seed) == ("sin-vit", 1):
            raise DivergenceError
        metrics = STUDIES["streaking"].metrics + STUDIES["robustness"].metrics
        return {"parameters": 1, **dict.fromkeys(metrics, 1.0 + trial_config.seed)}

    monkeypatch.setattr(streaking, "run_trial", run_trial)
    return calls


def test_compute_statistics_five_differences_of_one_sign_give_minimum_p():
    reference = dict(enumerate([5.0, 1.0, 4.0, 2.0, 3.0]))
    values = {seed: value - 0.01 * (1 + seed) for seed, value in reference.items()}
    result = summary.compute_statistics(values, reference)
    assert result["p"] == 0.0625
    assert (result["mean"], result["deviation"]) == pytest.approx((2.97, 1.5859), abs=1e-4)
    assert summary.compute_statistics(reference, reference)["p"] == 1
    assert summary.compute_statistics({0: 1.0, 7: 2.0}, reference).keys() == {"mean", "deviation", "values"}


@pytest.mark.parametrize("name", STUDIES)
def test_catalogue_each_study_has_valid_arms_and_options(name):
    study = STUDIES[name]
    arm_names = [arm.name for arm in study.arms]
    assert len(set(arm_names)) == len(arm_names)
    assert {arm.reference_name for arm in study.arms} <= {None, *arm_names}
    if study.task in ("streaking", "digits", "fringes"):
        assert any(arm.options.get("basis") == "identity" for arm in study.arms)
    run_trial = importlib.import_module(f"sinbasis.studies.experiments.{study.task}").run_trial
    for preset in presets.PRESETS:
        for arm in study.arms:
            options = presets.resolve_options(study.task, preset, arm.options) | {"out": "run"}
            options |= {"data": "real", "digest": ""} if study.data_description else {}
            config_options = {key: options.pop(key) for key in options.keys() & config.FIELDS}
            inspect.signature(run_trial).bind(config.Config.from_options(config_options), **options)


@pytest.mark.parametrize(
    ("name", "arm_name", "expected_file_name"),
    [
        ("streaking", "CNN", "64f769a6b2e9f857436b.json"),
        ("baselines", "FNO", "85f54839b0855038be83.json"),
        ("robustness", "ViT, tunable sine", "c579179671e2c3d727e6.json"),
        ("starts", "CNN, first waves, sine", "7790a6671384e82e42fc.json"),
        ("digits", "CNN, sine", "6b4980f80a89fc477583.json"),
        ("fringes", "Path integration", "3cb585514bc93db25cc5.json"),
        ("transfer", "Sine, DANN", "efbd7ac31148b308e8fd.json"),
        ("synthshape", "ViT", "7c58eccf7f1427929980.json"),
        ("halligalli", "SONIC, no hints", "d9824722cecf48ae8884.json"),
        ("resolution", "SONIC, learned table", "5bca166b620b56989f18.json"),
        ("filters", "SONIC, isotropic", "9f209a4ab8bddd8188a1.json"),
        ("sizes", "SONIC, 2 modes", "6700758840f8a91d5fef.json"),
    ],
)
def test_study_trial_file_name_equals_released_name(
    name, arm_name, expected_file_name, tmp_path, monkeypatch
):
    """Version 0.1.0 wrote these names at seed 0. With other names, stored trials would run again."""
    study = STUDIES[name]
    arms = [arm for arm in study.arms if arm.name == arm_name]
    monkeypatch.setitem(STUDIES, name, study._replace(arms=arms))
    monkeypatch.setattr(presets, "TASK_OPTIONS", DEFAULT_TASK_OPTIONS)
    monkeypatch.setattr(presets, "FAMILY_OVERRIDES", DEFAULT_FAMILY_OVERRIDES)
    monkeypatch.setattr(sk, "__version__", "0.1.0")  # The version is hashed too.
    monkeypatch.setattr(summary, "write_report", lambda report, base_path: None)
    experiment = importlib.import_module(f"sinbasis.studies.experiments.{study.task}")
    monkeypatch.setattr(experiment, "run_trial", lambda trial_config, **options: None)
    data_path = None
    if study.data_description:
        (data_path := tmp_path / "data").write_bytes(b"data")
        monkeypatch.setattr(experiment, "list_data_files", lambda path: [path])
    sinbasis.study(name, seeds=1, data=data_path, out=tmp_path)
    assert [path.name for path in (tmp_path / "trials").glob("*.json")] == [expected_file_name]


def test_study_command_two_seeds_writes_table_json_and_plot(two_arm_study, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "reuse_memory", lambda: None)
    assert cli.main(["study", "streaking", "--seeds", "2", "--out", str(tmp_path)]) == 0
    assert "With a seed count of 2, the minimum p is 0.5" in capsys.readouterr().out
    baseline, control = json.loads((tmp_path / "streaking-small.json").read_text())["rows"]
    values = baseline["scores"]["clean"]["values"]
    assert values[0] != values[1]
    assert control["scores"]["clean"]["values"] == pytest.approx(values, rel=1e-3)
    assert f"| CNN | {baseline['parameters']:,} | 2 |" in (tmp_path / "streaking-small.md").read_text()
    assert (tmp_path / "streaking-small.png").read_bytes().startswith(b"\x89PNG")


def test_study_after_interrupt_resumes_to_same_scores(two_arm_study, tmp_path, monkeypatch):
    expected = sinbasis.study("streaking", seeds=1, out=tmp_path / "uninterrupted")
    on_train_epoch_end, epochs = TrainingModule.on_train_epoch_end, []

    def interrupt_second_trial(self):
        on_train_epoch_end(self)
        epochs.append(self.current_epoch)
        if len(epochs) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainingModule, "on_train_epoch_end", interrupt_second_trial)
    with pytest.raises(KeyboardInterrupt):
        sinbasis.study("streaking", seeds=1, out=tmp_path)
    assert len(json.loads((tmp_path / "streaking-small.json").read_text())["rows"]) == 1
    resumed = sinbasis.study("streaking", seeds=1, out=tmp_path)
    assert epochs == [0, 1, 0, 1]
    assert [row["scores"] for row in resumed["rows"]] == [row["scores"] for row in expected["rows"]]
    assert not list(tmp_path.rglob("*.pt"))


def test_study_reuses_only_trials_with_equal_options(mock_trial_calls, tmp_path):
    sinbasis.study("streaking", seeds=2, out=tmp_path)
    report = sinbasis.study("robustness", seeds=3, out=tmp_path)
    assert len(mock_trial_calls) == 3 * len(STUDIES["streaking"].arms)
    diverged_row = next(row for row in summary.make_table(report) if row[0] == "ViT, sine")
    assert diverged_row[2:4] == ["3, 1 diverged", "2.00 ± 1.4 (p 1)"]
    sinbasis.study("streaking", seeds=1, out=tmp_path, preset="full")
    assert len(mock_trial_calls) == 4 * len(STUDIES["streaking"].arms)


def test_study_locked_trial_runs_last(two_arm_study, mock_trial_calls, tmp_path):
    sinbasis.study("streaking", seeds=1, out=tmp_path)
    result_paths = list((tmp_path / "trials").glob("*.json"))
    first_path = next(
        path for path in result_paths if json.loads(path.read_text())["options"]["model"] == "cnn"
    )
    lock = filelock.FileLock(first_path.with_suffix(".lock"), thread_local=False)
    lock.acquire()
    for path in result_paths:
        path.unlink()
    thread = threading.Thread(target=sinbasis.study, args=["streaking"], kwargs=dict(seeds=1, out=tmp_path))
    thread.start()
    while len(mock_trial_calls) < 3 and thread.is_alive():
        thread.join(0.01)
    lock.release()
    thread.join()
    assert mock_trial_calls[2:] == [("sin-cnn", 0), ("cnn", 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(name="streak"), "a study must be one of streaking, "),
        (dict(name="digits"), "digits requires --data: a CSV manifest"),
        (dict(name="sizes", data="."), "sizes generates its data"),
        (dict(name="sizes", preset="large"), "--preset must be one of small, full"),
        (dict(name="sizes", seeds=0), "--seeds must be an integer"),
        (dict(name="fringes", data="nowhere"), "nowhere must be a directory of unwrapped phases"),
        (dict(name="digits", data="nowhere"), "nowhere must be a CSV manifest"),
    ],
)
def test_study_invalid_option_raises_before_writing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sinbasis.study(**options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["digits", "fringes", "transfer", "resolution", "filters", "halligalli"])
def test_study_each_arm_reports_finite_metrics(name, tmp_path, request):
    data_fixture = {"digits": "speaker_manifest", "fringes": "scene_directory"}.get(STUDIES[name].task)
    data = data_fixture and request.getfixturevalue(data_fixture)
    report = sinbasis.study(name, seeds=1, out=tmp_path / "out", data=data)
    assert [row["arm"] for row in report["rows"]] == [arm.name for arm in STUDIES[name].arms]
    assert all(0 <= score["mean"] < math.inf for row in report["rows"] for score in row["scores"].values())


def test_study_changed_data_runs_new_trials(scene_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(STUDIES, "fringes", STUDIES["fringes"]._replace(arms=STUDIES["fringes"].arms[-1:]))
    errors = []
    for step in (1, 4):  # Path integration fails if adjacent pixels differ by more than π.
        phase = np.ones((40, 1), np.float32) * np.arange(1, 103) * step
        tifffile.imwrite(scene_directory / "0_UNW.tif", phase)
        (row,) = sinbasis.study("fringes", seeds=1, out=tmp_path / "out", data=scene_directory)["rows"]
        errors.append(row["scores"]["RMSE"]["mean"])
    assert errors[0] < 1e-3 < 1 < errors[1]


def test_sample_crops_excludes_missing_data_and_columns_of_other_split(scene_directory):
    paths = fringes.list_data_files(scene_directory)
    train, test = (fringes.sample_crops(paths, is_test, crop_count=300, seed=0) for is_test in (False, True))
    assert 0 < train.min() <= train.max() < 1000 < test.min()


def test_digits_each_seed_holds_out_all_clips_of_one_speaker(speaker_manifest):
    speakers = {row.split(",")[0]: row[-1] for row in speaker_manifest.read_text().splitlines()[1:]}
    for seed, test_speaker in enumerate("abc"):
        splits, _ = serialize_records(
            digits._load_with_held_out_speaker(str(speaker_manifest), seed, "").records
        )
        assert {speakers[name] for name in splits.pop("test")} == {test_speaker}
        assert test_speaker not in {speakers[name] for split in splits.values() for name in split}


def test_unwrapper_dann_gradient_step_increases_domain_loss():
    model = fringes.Unwrapper(config.Config("cnn", width=2))
    phases = fringes.simulate_phases(8, seed=0).chunk(2)
    weight = model.network.decoder[-1].norm.weight

    def compute_loss_and_grad(progress):
        torch.manual_seed(0)
        loss = model.compute_losses(*phases, torch.tensor(progress)).sum()
        return loss, torch.autograd.grad(loss, weight)[0]

    initial_loss, grad_without_reversal = compute_loss_and_grad(0.0)
    final_loss, grad_with_reversal = compute_loss_and_grad(1.0)
    assert final_loss.item() == pytest.approx(initial_loss.item())
    step = torch.nn.functional.normalize(grad_with_reversal - grad_without_reversal, dim=0) * 1e-2
    with torch.no_grad():
        model.network.head.weight.zero_()  # Now the step can change only the domain loss.
    loss_before, _ = compute_loss_and_grad(0.0)
    weight.data -= step
    loss_after, _ = compute_loss_and_grad(0.0)
    assert loss_after > loss_before


@pytest.mark.parametrize("tunable", [False, True])
@pytest.mark.parametrize("scheme", ["waves", "first waves", "wide"])
def test_reinitialize_weights_sine_and_identity_get_equal_weights(scheme, tunable):
    weights = []
    for basis in ("sin", "identity"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(sk.SinConv2d(4, 8, 3, tunable=tunable, basis=basis) for _ in range(2)))
        default_weight = model[1].weight.clone()
        initialization.reinitialize_weights(model, scheme)
        assert torch.equal(model[1].weight, default_weight) == (scheme == "first waves")
        weights.append(torch.stack([layer.weight for layer in model]))
    torch.testing.assert_close(*weights)


def test_plane_wave_angles_shifted_input_keeps_response_magnitude():
    angle, x = initialization.sample_plane_wave_angles(torch.Size([6, 5, 8])), torch.randn(5, 8)
    before, after = (((1j * angle).exp() * image).sum((1, 2)) for image in (x, x.roll((2, 3), (0, 1))))
    torch.testing.assert_close(before.abs(), after.abs(), atol=1e-4, rtol=0)


def test_isotropic_mixer_after_optimizer_step_commutes_with_transpose():
    block = mixers._build_block("isotropic", 0, width=4, mode_count=2, size=8, boundary="circular")
    layer, x = block.filter, torch.randn(1, 4, 8, 8)
    layer(x).square().sum().backward()
    torch.optim.Adam(layer.parameters(), 0.1).step()
    torch.testing.assert_close(layer(x.mT), layer(x).mT)


@pytest.mark.parametrize("size", [12, 16, 32])
def test_tabulated_filter_at_any_size_matches_sonic_at_initialization(size):
    layer = sk.Sonic2d(2, 2, modes=3, bias=False)
    table = mixers.TabulatedFilter(layer.frequency_response(16).detach(), layer.in_mix, layer.out_mix)
    angles = torch.arange(size) * (2 * math.pi / size)
    x = torch.stack([(3 * angles[:, None] - 2 * angles).cos(), (angles[:, None] + 4 * angles).sin()])[None]
    torch.testing.assert_close(table(x, None), layer(x, 16 / size), atol=1e-4, rtol=0)
