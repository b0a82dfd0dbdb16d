"""The tuner without a user interface. Its public Python API is `rocmtune.core.api`."""

__version__ = "0.1.0"
