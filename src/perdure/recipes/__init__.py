"""Complete training systems, written on the public API alone."""
