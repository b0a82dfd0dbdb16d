"""Tunes a server: what to launch next, one launch from start to end, and its records."""
