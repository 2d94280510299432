"""The directory of the nnU-Net trainer. `python -m sinbasis.nnunet` prints it, for `nnUNet_extTrainer`."""
