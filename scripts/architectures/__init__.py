"""Darknet architectures, stated in terms of their building blocks.

To add one, write a function in `models` that assembles a `builder.Network` from `settings`, `backbones`,
`necks` and `heads`, list it in `models.MODELS`, and run scripts/make_cfgs.py.

A weights file is a plain run of numbers in layer order, so the order in which layers are added, and the order
of a route's sources, must stay as the published weights expect.
"""
