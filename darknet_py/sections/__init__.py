"""The kinds of layer that a cfg can hold, which Darknet calls sections.

A section's class here gives its keys, shapes and params without torch, and its module in `layers` computes it. A new
one needs those two classes, and a line in layers/registry.py.
"""
