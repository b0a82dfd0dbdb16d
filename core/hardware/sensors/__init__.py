"""Holds the sources of telemetry, one to a module, so that each library is imported on demand."""
