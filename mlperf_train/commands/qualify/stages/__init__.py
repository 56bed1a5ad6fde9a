"""One file for each stage: the tasks that nodes carry out, and `run`, with which the coordinator judges them."""
