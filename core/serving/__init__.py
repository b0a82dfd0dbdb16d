"""This package knows inference servers: their commands, their processes and their load."""
