"""Writing a model in other formats, and reading one that a port or a fork of Darknet trained.

`convert.py` has the flow and the table of formats. Each format's writer is given an `Export`, and checks its own file.
The formats that torch traces go through `tracing.py`. `dialects.py` has the table of ports and forks.
"""
