"""The back end for Intel Gaudi."""
