"""Device identity, specifications and telemetry."""
