"""Child processes, the accuracy check and the timers."""
