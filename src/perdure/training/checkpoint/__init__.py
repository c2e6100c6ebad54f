"""Saving and restoring a loop's state: checkpoints to resume from, and snapshots of the weights."""
