"""The files that a stack loads, with the lines that activate them."""
