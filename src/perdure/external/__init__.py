"""Evaluating checkpoints that another trainer wrote. They are passed on by path, and never unpickled."""
