"""The loops of each operation. kernel.py says what a kernel must provide."""
