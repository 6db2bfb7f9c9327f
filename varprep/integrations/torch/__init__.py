"""A data loader and two collators, for a training loop of your own."""

from varprep.integrations.torch.collators import collate, collate_flat
from varprep.integrations.torch.data_loader import Step, loader

__all__ = ["Step", "collate", "collate_flat", "loader"]
