"""Copies of a campaign on the Hub, in an object store, in TensorBoard and in W&B, made from its runs directory."""
