"""A data loader and collators, for a training loop of your own."""

from varprep.integrations.torch.collators import collate, collate_flat, collate_tree
from varprep.integrations.torch.data_loader import Step, loader
from varprep.integrations.torch.tree_mask import TreeMask

__all__ = ["Step", "TreeMask", "collate", "collate_flat", "collate_tree", "loader"]
