"""Copies of a campaign on the Hugging Face Hub, in TensorBoard and in W&B, made from its files alone."""
