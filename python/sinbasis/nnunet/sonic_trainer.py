"""An nnU-Net trainer for SonicNet. nnU-Net imports it as a top-level module, so its imports are absolute."""

from typing import Any

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from sinbasis.models.sonicnet import SonicNet

# nnU-Net's -pretrained_weights skips the keys with ".seg_layers.", whose shapes depend on the classes.
HEAD_PREFIX, CHECKPOINT_HEAD_PREFIX = "heads.", "decoder.seg_layers."


def _replace_key_prefix(state_dict: dict[str, Any], old_prefix: str, new_prefix: str) -> None:
    for key in [key for key in state_dict if key.startswith(old_prefix)]:
        state_dict[new_prefix + key.removeprefix(old_prefix)] = state_dict.pop(key)


def _rename_saved_heads(module: SonicNet, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    _replace_key_prefix(state_dict, prefix + HEAD_PREFIX, prefix + CHECKPOINT_HEAD_PREFIX)


def _rename_loaded_heads(module: SonicNet, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    _replace_key_prefix(state_dict, prefix + CHECKPOINT_HEAD_PREFIX, prefix + HEAD_PREFIX)


class nnUNetTrainerSonic(nnUNetTrainer):
    """nnU-Net's default trainer with SonicNet as the network and AdamW as the optimizer.

    The patch size, pooling strides, augmentation, loss and learning rate schedule are nnU-Net's. nnU-Net
    resamples every scan to its target spacing, so SonicNet's relative spacing is always 1. nnU-Net calls the
    constructor, whose arguments are those of `nnUNetTrainer`.

    Example:
        Select the trainer by name in nnU-Net's commands::

            export nnUNet_extTrainer=$(python -m sinbasis.nnunet)
            nnUNetv2_train 4 3d_fullres 0 -tr nnUNetTrainerSonic
            nnUNetv2_predict -i scans -o masks -d 4 -c 3d_fullres -f 0 -tr nnUNetTrainerSonic
    """

    @staticmethod
    def build_network_architecture(
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> SonicNet:
        """Build a SonicNet with the pooling strides of an nnU-Net configuration.

        Args:
            plans_manager: nnU-Net's plans. Unused.
            configuration_manager: The configuration. Its `pool_op_kernel_sizes` has the stride of each
                stage; the first stage does not downsample.
            num_input_channels: The number of modalities.
            num_output_channels: The number of classes or regions.
            enable_deep_supervision: Whether `forward` returns a list of logits, finest first.

        Returns:
            A network from `(N, num_input_channels, *size)` to logits `(N, num_output_channels, *size)`.

        Example:
            >>> from types import SimpleNamespace
            >>> configuration = SimpleNamespace(pool_op_kernel_sizes=[(1, 1), (2, 2), (2, 2)])
            >>> network = nnUNetTrainerSonic.build_network_architecture(None, configuration, 1, 3, False)
            >>> network(torch.zeros(1, 1, 16, 16)).shape
            torch.Size([1, 3, 16, 16])
        """
        strides = configuration_manager.pool_op_kernel_sizes[1:]
        # Inference loads the training checkpoint, so the network always needs all heads.
        network = SonicNet(num_input_channels, num_output_channels, strides, deep_supervision=True)
        network.deep_supervision = enable_deep_supervision
        network.register_state_dict_post_hook(_rename_saved_heads)
        network.register_load_state_dict_pre_hook(_rename_loaded_heads)
        return network

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Set whether the network returns the logits of its coarser levels too."""
        for module in self.network.modules():  # DDP or torch.compile may have wrapped the network.
            if isinstance(module, SonicNet):
                module.deep_supervision = enabled

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        """Return AdamW, which suits SonicNet, and nnU-Net's polynomial learning rate scheduler."""
        optimizer = torch.optim.AdamW(
            self.network.parameters(), self.initial_lr, weight_decay=self.weight_decay
        )
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr, self.num_epochs)
