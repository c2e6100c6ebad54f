"""One file for each command on a campaign, and the public `Campaign`."""
