"""The `rocmtune` and `rocmtune-tui` commands."""

import gc

# Imports make many objects that all stay. At the default of 700, looking for garbage among them
# takes a fifth of the start. `running.run` lowers it again.
gc.set_threshold(1_000_000)
