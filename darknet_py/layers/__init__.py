"""The torch module of each section, and the losses of the heads."""
