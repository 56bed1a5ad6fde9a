"""Decode, crop and resize images, on the host or on the device."""
