"""`convert` and `fold` on models from other libraries, with random weights."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import sinbasis_kernels as sk

from ..harness.compare import assert_close


class ZooModel(NamedTuple):
    module_name: str
    build: Callable[[ModuleType], torch.nn.Module]
    input_shape: tuple[int, ...] = (2, 3, 32, 32)


VIT_OPTIONS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
MODELS = {
    "torchvision mobilenet": ZooModel(
        "torchvision", lambda torchvision: torchvision.models.mobilenet_v3_small(num_classes=4)
    ),
    "torchvision vit": ZooModel(
        "torchvision", lambda torchvision: torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 32)
    ),
    "timm resnet": ZooModel("timm", lambda timm: timm.create_model("test_resnet", zero_init_last=False)),
    "timm convnext": ZooModel("timm", lambda timm: timm.create_model("test_convnext", ls_init_value=1.0)),
    "transformers vit": ZooModel(
        "transformers",
        lambda transformers: transformers.ViTModel(transformers.ViTConfig(image_size=32, **VIT_OPTIONS)),
    ),
    "monai unet": ZooModel(
        "sinbasis.tasks.segmentation",  # It imports MONAI with a workaround for recent versions of torch.
        lambda package: package.monai.networks.nets.UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=1),
        input_shape=(1, 1, 8, 8, 12),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_convert_third_party_model_preserves_output_and_folds_back(name):
    zoo_model = MODELS[name]
    model, x = zoo_model.build(pytest.importorskip(zoo_model.module_name)), torch.randn(zoo_model.input_shape)
    if name == "torchvision vit":
        torch.nn.init.normal_(model.heads.head.weight, std=0.1)  # torchvision initializes it to zero.
    expected_keys = list(model.state_dict())

    def compute_output():
        return tree_leaves(model(x))[0]

    model.eval()
    expected = compute_output()
    for target in ("sin", "tunable"):
        changed = sk.convert(model, target).changed
        assert len(changed) >= 4
        assert_close(compute_output(), expected, 2e-5)
        compute_output().square().sum().backward()
        assert model.get_submodule(next(iter(changed))).raw_weight.grad.any()
        assert list(sk.fold(model).changed) == list(changed)
        assert list(model.state_dict()) == expected_keys
        assert_close(compute_output(), expected, 2e-5)
    assert bool(sk.convert(model, "sonic").changed) != name.endswith("vit")
    assert compute_output().shape == expected.shape
    assert compute_output().isfinite().all()
