"""`perdure clean`: what uses a campaign's disk space, and what may be deleted."""
