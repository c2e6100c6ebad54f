"""Sending a live function to the workers, as a generated module that contains everything the function reads."""
