"""What the user asked for: the campaign file, configs, and the identity of a run."""
