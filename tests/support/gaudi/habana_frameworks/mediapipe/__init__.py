"""The media pipe in its "legacy" form, after the interface of habana-media-loader 1.24.1. Pillow does the decoding."""
