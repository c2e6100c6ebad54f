"""The runs directory. All state is in its files, and no two processes write the same path."""
