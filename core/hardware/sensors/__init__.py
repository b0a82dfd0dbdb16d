"""The sources of telemetry, one to a module."""
