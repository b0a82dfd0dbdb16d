"""This package holds the kernel families, their providers, and the runtime behind the API."""
