"""A loop's Python objects to plain values and tensors, and back into the same objects."""
