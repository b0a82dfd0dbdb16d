"""Reads a server's command out of a script or a manifest, and writes changes back into it."""
