"""BridgeTower fine-tuning on pairs of images and texts."""
