"""The `torchfix-dataloader` command."""
