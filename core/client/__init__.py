"""Sends commands to a running engine, or applies them to the store when none runs."""
