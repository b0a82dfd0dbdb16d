"""This package holds the panels that show a session or a plan."""
