"""Find and read logs, and the configs and submission files around them."""
