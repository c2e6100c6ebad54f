"""Holding work still while a GPU is too hot."""
