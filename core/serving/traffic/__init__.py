"""The requests that a server is measured with: made up, or read from a file of real ones."""
