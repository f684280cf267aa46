"""A whole detector as an object file, for programs in C.

linking.py   joins the parts, and writes the object file and its header
handle.py    `open` and `close`, the layout of a handle's memory, and the threads of a forward pass
results.py   `detect` and `classify`, from their arguments to their results
"""
