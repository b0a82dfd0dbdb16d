"""The phases of `optimize`, `profile` and `verify`, as the engine carries them out."""
