"""Readers for file formats that more than one benchmark may use."""
