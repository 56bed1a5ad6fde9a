"""The classes that a benchmark implements."""
