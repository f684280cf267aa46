"""The loops of each operation."""
