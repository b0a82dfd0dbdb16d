"""The `rocmtune` and `rocmtune-tui` commands."""

import gc

# Imports and a session's records make many objects that all stay. At the default of 700, looking
# for garbage among them takes a fifth of the start.
gc.set_threshold(50_000)
