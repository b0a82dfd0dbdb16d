"""What a client of an engine needs: its commands, its socket, its process, and a new session."""
