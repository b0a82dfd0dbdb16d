"""The records of a session, and their store."""
