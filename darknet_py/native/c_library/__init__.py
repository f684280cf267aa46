"""A whole detector as an object file, for programs in C.

linking.py   joins the parts, and writes the object file and its header
handle.py    `open` and `close`, the layout of a handle's memory, and the threads of a forward pass
results.py   `detect` and `classify`: the resize, the threshold and NMS
decoding.py  from a head's input to boxes and scores
"""
