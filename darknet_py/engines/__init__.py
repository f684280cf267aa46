"""The ways to run a network for inference.

    spec.py       what a user asks for, and what an engine declares before it starts
    choice.py     the table of engines, and how `auto` chooses from it
    engine.py     what a running engine must provide, and what it inherits
    decoding.py   from a head's input to boxes and scores, in NumPy

The engines themselves are in native.py, pytorch.py (with cuda.py), onnxruntime.py and openvino.py. The last two share
runtime.py. `--help` imports spec.py and choice.py, so those two import nothing heavy until an engine starts.
"""
