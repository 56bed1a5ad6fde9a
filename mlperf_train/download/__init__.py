"""Fetch MLCommons' files, and compare local files with their published checksums."""
