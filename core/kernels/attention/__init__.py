"""The attention family compares the back ends that torch can select."""
