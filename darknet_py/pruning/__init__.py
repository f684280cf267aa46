"""`prune`: a smaller cfg and weights from a larger one.

`groups.py` works out from the graph which channels can only go together. `channels.py` ranks them, on the pictures of
`examples.py`, and removes those that matter least for the work that they cost. `prune.py` runs it all, and also removes
classes.
"""
