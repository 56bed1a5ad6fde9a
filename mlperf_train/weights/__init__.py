"""Starting checkpoints: finding them, checking them against a model, and loading them."""
