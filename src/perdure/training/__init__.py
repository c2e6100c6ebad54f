"""What a training function uses: the run, its loop, its state and its data."""
