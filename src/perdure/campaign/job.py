"""The name under which job scripts that are already in Slurm's queue start `perdure.slurm.job`. It must stay."""

from perdure.slurm.job import main

if __name__ == "__main__":
    main()
