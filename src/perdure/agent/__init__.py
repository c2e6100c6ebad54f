"""For agents: the tuning environment, its servers and baselines, and tools over a user's own campaign."""
