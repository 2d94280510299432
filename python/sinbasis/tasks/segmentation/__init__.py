"""Segmentation of 3-D scans and 2-D images. Importing this package imports MONAI."""

from unittest import mock

import torch

# MONAI 1.6 decorates two classes with `torch.jit.interface`, which torch 2.16 lacks, so its import fails.
with mock.patch.object(torch.jit, "interface", getattr(torch.jit, "interface", lambda cls: cls), create=True):
    import monai  # noqa: F401
