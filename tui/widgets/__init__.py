"""This package holds what panels and screens are built from: tables, plots, dialogs and forms."""
