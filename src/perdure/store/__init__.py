"""The folder of runs. Files are the only truth, and no two processes write one path."""
