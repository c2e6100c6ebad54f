"""Reading runs back from their folders. Nothing here imports the user's code."""
