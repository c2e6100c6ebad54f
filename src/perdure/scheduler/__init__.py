"""Keeping slots busy: which task starts next, and what happens when an attempt ends."""
