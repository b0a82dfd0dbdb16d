"""Changes settings in a running server, so that a trial of a search needs no launch."""
