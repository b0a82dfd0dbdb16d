"""Puts a load on a server, measures its replies, and compares its answers."""
