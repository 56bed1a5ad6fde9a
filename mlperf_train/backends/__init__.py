"""Code that depends on the kind of device. Only this package imports a vendor's library."""
