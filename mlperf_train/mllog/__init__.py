"""Write and read :::MLLOG records."""
