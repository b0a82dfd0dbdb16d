"""Defines the records of a session, the store that holds them, and the ranking of trials."""
