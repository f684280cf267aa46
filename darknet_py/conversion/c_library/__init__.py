"""`convert` to an object file and its header: a whole detector for a C program, which needs only libc.

The network is the native engine's code. There is no C compiler at hand, so what the engine does in Python is written
here in LLVM's assembly language too. In reading order:

    header.py    what the user's program sees
    scalar.py    writing a function with Python's operators, `for` and `with`
    image.py     the weights, and the tables that say where everything lies in a handle's memory
    handle.py    open and close, and the threads that help with a pass
    pictures.py  Darknet's resize, from the caller's pixels
    decoding.py  each kind of head
    results.py   detect and classify, with NMS
    linking.py   all of that as one object file
    writer.py    the self-check, in which trial.py loads that file and calls it
"""
