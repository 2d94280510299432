"""The default options of each task: "small" for a CPU, and "full" for a GPU, at the papers' sizes.

Option names and values are hashed into the trial file names, so a change makes stored trials run again.
"""

from typing import Any

PRESETS = ("small", "full")
Options = dict[str, Any]

# A tuple has one value for each of PRESETS. `tested`, `disturbed` and `attacked` are numbers of test
# samples: in all, for each perturbation, and for PGD.
TASK_OPTIONS: dict[str, Options] = {
    "streaking": dict(
        data="streaking", samples=(8000, 80000), size=(64, 128), width=(8, 32), batch_size=(32, 64),
        epochs=(12, 100), disturbed=(256, 2048), attacked=(64, 1024),
    ),
    "digits": dict(width=(16, 32), batch_size=(32, 64), epochs=(10, 100)),
    "fringes": dict(
        samples=(2048, 16384), width=(8, 32), batch_size=(16, 64), epochs=(8, 50), lr=(1e-2, 5e-3),
    ),
    "synthshape": dict(
        model="sonicnet", data="synthshape", samples=(1000, 10000), tested=(100, 1000), width=(16, 64),
        depth=4, modes=(16, 32), batch_size=(8, 32), epochs=(10, 100), lr=(2e-2, 5e-3),
    ),
    "halligalli": dict(
        model="sonic", data="halligalli", samples=(8000, 80000), tested=(1000, 4000), size=(32, 64),
        width=(32, 64), depth=(3, 4), modes=(8, 32), batch_size=(32, 64), epochs=(8, 50), lr=(2e-2, 5e-3),
    ),
}  # fmt: skip
# The options that a model family or mixer needs to converge, by (task, preset, family). They apply to a
# baseline and to its sine variants alike.
FAMILY_OVERRIDES: dict[tuple[str, str, str], Options] = {
    ("streaking", "small", "vit"): dict(depth=2, lr=3e-3),
    ("streaking", "small", "siren"): dict(lr=3e-3),
    ("streaking", "small", "fno"): dict(depth=2, lr=1e-2),
    ("streaking", "small", "timm:resnet18.a1_in1k"): dict(epochs=2, lr=2e-3),
    ("synthshape", "small", "vit"): dict(depth=2, lr=3e-3, epochs=30),
    ("halligalli", "small", "vit"): dict(depth=2, lr=1e-3),
    ("synthshape", "full", "vit"): dict(lr=1e-3),
    ("halligalli", "full", "vit"): dict(lr=5e-4),
}


def resolve_options(task: str, preset: str, arm_options: Options) -> Options:
    """Merge TASK_OPTIONS, `arm_options` and FAMILY_OVERRIDES for one preset. Later ones take precedence."""
    preset_index = PRESETS.index(preset)
    options = {
        name: value[preset_index] if isinstance(value, tuple) else value
        for name, value in (TASK_OPTIONS[task] | arm_options).items()
    }
    family = options.get("mixer") or options["model"].split("-")[-1]
    return options | FAMILY_OVERRIDES.get((task, preset, family), {})
