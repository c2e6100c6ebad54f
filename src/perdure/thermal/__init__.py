"""Holding work still while a card is too hot."""
