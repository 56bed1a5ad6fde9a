"""Device-specific code. Only this package imports a vendor's library."""
