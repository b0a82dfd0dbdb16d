"""Plays a session back from its store, which it only reads."""
