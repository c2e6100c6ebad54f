"""The state of a `perdure.loop`, which the user does not list: finding it, saving what changes, checking the rest."""
