"""Figures that our scorer derives from MLCommons' published logs."""
