"""`prune`: a smaller cfg and weights from a larger one.

1. `groups.py` works out from the graph which channels can only go together.
2. `ranking.py` says how much each channel matters.
3. `choosing.py` picks the groups that matter least for the work that they cost.
4. `removing.py` writes the model without them.

`classes.py` removes classes instead, and `prune.py` runs it all.
"""
