"""The panels of the session screen, one to a module."""
