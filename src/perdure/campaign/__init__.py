"""Planning a campaign, driving it to its end, and reading it back."""
