"""From files on disk to batches: formats, order, loading and verification."""
