"""The definitions of the studies. `sinbasis --help` imports this module, so it must not import torch.

Study names, questions, units, arm names and metric names are stored in reports.
"""

import os
from typing import Any, NamedTuple

from .. import InputError
from .presets import PRESETS, Options


class Arm(NamedTuple):
    """One of the configurations that a study compares."""

    name: str
    reference_name: str | None  # the arm that the significance test compares it with
    options: Options


class Study(NamedTuple):
    question: str
    task: str  # the name of a module in `experiments`
    unit: str
    metrics: list[str]  # the keys of a trial's scores that the report shows
    arms: list[Arm]
    default_seed_count: int = 5
    data_description: str = ""  # what `--data` must be; empty if the study generates its data


def _make_sine_options(
    family: str, initialization: str | None = None, tunable: bool = False, basis: str = "sin"
) -> Options:
    options = {"model": f"sin-{family}", "basis": basis, "tunable": tunable}
    return options | ({"start": initialization} if initialization else {})


def _make_family_arms(title: str, family: str) -> list[Arm]:
    """Return the baseline, the fixed sine, the tunable identity control and the tunable sine."""
    control_name = f"{title}, tunable identity"
    return [
        Arm(title, None, {"model": family}),
        Arm(f"{title}, sine", title, _make_sine_options(family)),
        Arm(control_name, title, _make_sine_options(family, tunable=True, basis="identity")),
        Arm(f"{title}, tunable sine", control_name, _make_sine_options(family, tunable=True)),
    ]


def _make_initialization_arms(title: str, family: str, scheme: str, tunable: bool = False) -> list[Arm]:
    """Return the identity control and the sine network, both initialized with `scheme`."""
    prefix = f"{title}, tunable {scheme}" if tunable else f"{title}, {scheme}"
    return [
        Arm(f"{prefix}, identity", title, _make_sine_options(family, scheme, tunable, basis="identity")),
        Arm(f"{prefix}, sine", f"{prefix}, identity", _make_sine_options(family, scheme, tunable)),
    ]


def _reduce_small_preset(*arms: Arm) -> list[Arm]:
    """Lower the small preset's trace resolution and epoch count, for a study with many arms."""
    return [arm._replace(options=arm.options | {"size": (32, 128), "epochs": (8, 100)}) for arm in arms]


def _make_mixer_arm(name: str, mixer: str, reference_name: str | None = "SONIC", **options: Any) -> Arm:
    return Arm(name, reference_name, {"mixer": mixer, **options})


def _make_transfer_arms(title: str, basis: str) -> list[Arm]:
    """Return an arm for each transfer method.

    A sine arm's reference is the identity arm of the same method. An identity arm's is the zero-shot one.
    """
    sources_by_method = {
        "zero-shot": "simulated",
        "fine-tuned": "fine-tuned",
        "DANN": "dann",
        "two real scenes alone": "few",
    }
    arms = []
    for method, source in sources_by_method.items():
        identity_reference = None if method == "zero-shot" else "Identity, zero-shot"
        reference_name = f"Identity, {method}" if basis == "sin" else identity_reference
        options = _make_sine_options("cnn", basis=basis) | {"source": source}
        arms.append(Arm(f"{title}, {method}", reference_name, options))
    return arms


CNN_ARM, SINE_CNN_ARM, *TUNABLE_CNN_ARMS = _make_family_arms("CNN", "cnn")
IDENTITY_CNN_ARM = Arm("CNN, identity", "CNN", _make_sine_options("cnn", basis="identity"))
FIXED_CNN_ARMS = [CNN_ARM, IDENTITY_CNN_ARM, SINE_CNN_ARM]
VIT_ARM, *SINE_VIT_ARMS = _make_family_arms("ViT", "vit")
STREAKING_ARMS = [
    *FIXED_CNN_ARMS,
    *TUNABLE_CNN_ARMS,
    VIT_ARM,
    *SINE_VIT_ARMS,
    *_make_family_arms("Capsule", "capsule"),
]
SONIC_CNN_ARM = Arm("SONIC", "CNN", {"model": "sonic"})
# On real data, the identity control serves as the baseline CNN.
REAL_DATA_ARMS = [
    IDENTITY_CNN_ARM._replace(name="CNN", reference_name=None),
    SINE_CNN_ARM,
    *TUNABLE_CNN_ARMS,
    SONIC_CNN_ARM,
    Arm("SONIC hybrid", "CNN", {"model": "sonic-hybrid"}),
]

SONIC_MIXER_ARM = _make_mixer_arm("SONIC", "sonic", reference_name=None)
DILATED_MIXER_ARM = _make_mixer_arm("Dilated CNN", "dilated")
TABLE_MIXER_ARM = _make_mixer_arm("SONIC, learned table", "table")
MIXER_ARMS = [
    SONIC_MIXER_ARM,
    _make_mixer_arm("CNN", "cnn"),
    DILATED_MIXER_ARM,
    _make_mixer_arm("ViT", "vit"),
    _make_mixer_arm("GFNet", "gfnet"),
]

STREAKING_UNIT = "The phase's MSE over its variance"
FRINGES_UNIT = "The error of a crop's phase in radians"
FRINGES_DATA = "a directory of unwrapped interferograms, as TIFF files with unw in their names"

STUDIES = {
    "streaking": Study(
        question="Does the sine lower the error on streaking traces?",
        task="streaking",
        unit=STREAKING_UNIT,
        metrics=["clean"],
        arms=STREAKING_ARMS,
    ),
    "baselines": Study(
        question="Do a cosine, Fourier features or other networks do better?",
        task="streaking",
        unit=STREAKING_UNIT,
        metrics=["clean"],
        arms=_reduce_small_preset(
            *FIXED_CNN_ARMS,
            Arm("CNN, cosine", "CNN", _make_sine_options("cnn", basis="cos")),
            Arm("CNN, Fourier features", "CNN", {"model": "fourier-cnn"}),
            Arm("CNN, learned features", "CNN", {"model": "fourier-cnn", "tunable": True}),
            Arm("SIREN", "CNN", {"model": "siren"}),
            SONIC_CNN_ARM,
            Arm("FNO", "CNN", {"model": "fno"}),
            Arm("Pretrained ResNet-18", "CNN", {"model": "timm:resnet18.a1_in1k"}),
        ),
    ),
    "robustness": Study(
        question="Does the sine help against noise, attacks, shifts and other frequencies?",
        task="streaking",
        unit=STREAKING_UNIT,
        metrics=[
            "noise 0.2",
            "noise 0.5",
            "pgd 0.01",
            "shift 0.1",
            "rescale 0.5",
            "rescale 1.5",
            "rescale 2",
        ],
        arms=STREAKING_ARMS,
    ),
    "starts": Study(
        question="Does any initialisation make the sine earn its place?",
        task="streaking",
        unit=STREAKING_UNIT,
        metrics=["clean", "shift 0.1"],
        arms=_reduce_small_preset(
            *FIXED_CNN_ARMS,
            *_make_initialization_arms("CNN", "cnn", "first waves"),
            *_make_initialization_arms("CNN", "cnn", "waves"),
            *_make_initialization_arms("CNN", "cnn", "waves", tunable=True),
            *_make_initialization_arms("CNN", "cnn", "wide"),
            VIT_ARM,
            *_make_initialization_arms("ViT", "vit", "waves"),
            *_make_initialization_arms("ViT", "vit", "waves", tunable=True),
        ),
    ),
    "digits": Study(
        question="Does the sine help with a new speaker's digits?",
        task="digits",
        unit="Accuracy",
        metrics=["new speaker"],
        arms=REAL_DATA_ARMS,
        default_seed_count=6,
        data_description="a CSV manifest of clips, with the columns path, label and speaker",
    ),
    "fringes": Study(
        question="Does the sine help to unwrap real fringes?",
        task="fringes",
        unit=FRINGES_UNIT,
        metrics=["RMSE", "median RMSE"],
        arms=[*REAL_DATA_ARMS, Arm("Path integration", "CNN", {"model": "cnn", "source": "none"})],
        data_description=FRINGES_DATA,
    ),
    "transfer": Study(
        question="What carries over from simulated fringes to real ones?",
        task="fringes",
        unit=FRINGES_UNIT,
        metrics=["RMSE", "median RMSE"],
        arms=[*_make_transfer_arms("Identity", "identity"), *_make_transfer_arms("Sine", "sin")],
        data_description=FRINGES_DATA,
    ),
    "synthshape": Study(
        question="Is SONIC more robust on SynthShape?",
        task="synthshape",
        unit="Dice",
        metrics=["clean", "rotation 30", "shift 0.2", "scale 0.75", "scale 1.5", "distortion 4", "noise 1"],
        arms=MIXER_ARMS,
    ),
    "halligalli": Study(
        question="Does only SONIC solve HalliGalli?",
        task="halligalli",
        unit="Accuracy",
        metrics=["clean", "noise 0.5", "noise 1"],
        arms=[*MIXER_ARMS, _make_mixer_arm("SONIC, no hints", "sonic", hints=False)],
    ),
    "resolution": Study(
        question="What survives on another grid than the 64² of training?",
        task="synthshape",
        unit="Dice",
        metrics=["32²", "48²", "clean", "96²", "128²", "32², resampled", "128², resampled"],
        arms=[*MIXER_ARMS, TABLE_MIXER_ARM],
    ),
    "filters": Study(
        question="Do the modes need a direction, or the resolvent?",
        task="synthshape",
        unit="Dice",
        metrics=["clean", "rotation 30", "noise 1"],
        arms=[SONIC_MIXER_ARM, _make_mixer_arm("SONIC, isotropic", "isotropic"), TABLE_MIXER_ARM],
    ),
    "sizes": Study(
        question="How many modes, and parameters, does SONIC need?",
        task="synthshape",
        unit="Dice",
        metrics=["clean"],
        arms=[
            SONIC_MIXER_ARM,
            _make_mixer_arm("SONIC, 2 modes", "sonic", modes=2),
            _make_mixer_arm("SONIC, 8 channels and modes", "sonic", width=8, modes=8),
            DILATED_MIXER_ARM,
            _make_mixer_arm("Dilated CNN, 4 channels", "dilated", "SONIC, 8 channels and modes", width=4),
        ],
    ),
}


def find_study(name: str, preset: str, data: str | os.PathLike | None) -> Study:
    """Look up a study, and check `preset` and that `data` is given exactly if the study requires it."""
    if name not in STUDIES:
        raise InputError(f"a study must be one of {', '.join(STUDIES)}; got {name!r}")
    if preset not in PRESETS:
        raise InputError(f"--preset must be one of {', '.join(PRESETS)}; got {preset!r}")
    study = STUDIES[name]
    if study.data_description and not data:
        raise InputError(f"{name} requires --data: {study.data_description}")
    if data and not study.data_description:
        raise InputError(f"{name} generates its data; omit --data")
    return study
