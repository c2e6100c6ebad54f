"""The checks that tell a user when a resume would not give, or has not given, the bits of an uninterrupted run."""
