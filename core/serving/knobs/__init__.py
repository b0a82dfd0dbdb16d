"""Holds the catalogues of the frameworks' settings, and the code that reads them."""
