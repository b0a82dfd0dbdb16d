"""The `rocmtune` and `rocmtune-tui` commands."""
