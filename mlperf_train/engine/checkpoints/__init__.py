"""Save a run's state while it trains, and load it to continue after an interruption."""
