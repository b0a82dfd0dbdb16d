"""This package holds the console's screens. Each lists its panels, and handles its keys."""
