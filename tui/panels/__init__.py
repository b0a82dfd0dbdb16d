"""The panels that show a session or a plan."""
