"""Evaluating checkpoints that another trainer wrote. They are handed on by path, and never opened as pickles."""
