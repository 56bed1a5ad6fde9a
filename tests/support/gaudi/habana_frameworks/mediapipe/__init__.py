"""The "legacy" media pipe, with the interface of habana-media-loader 1.24.1. Pillow does the decoding."""
