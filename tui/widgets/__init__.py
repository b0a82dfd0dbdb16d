"""The parts that panels and screens are built from: tables, plots, dialogs and forms."""
