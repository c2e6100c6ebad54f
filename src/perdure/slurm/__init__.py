"""Running a campaign as Slurm job arrays. Each job is an ordinary driver for its own runs."""
