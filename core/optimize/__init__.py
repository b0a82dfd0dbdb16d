"""From a running deployment to a verified bundle: what needs no process of its own."""
