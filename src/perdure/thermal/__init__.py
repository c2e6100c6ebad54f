"""Suspending work while a GPU is too hot."""
