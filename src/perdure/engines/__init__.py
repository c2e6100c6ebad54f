"""Where attempts run. An engine starts one, says when it has ended, and stops it; it never retries."""
