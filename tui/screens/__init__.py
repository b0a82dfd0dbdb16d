"""The screens of the console. Each one lists its panels, and handles its keys."""
