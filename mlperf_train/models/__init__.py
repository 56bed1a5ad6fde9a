"""The three networks, each in one file."""
