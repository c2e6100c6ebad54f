"""Using a run's provenance: writing out its source, listing what has changed, and training it again."""
