"""Detections over HTTP: the command `serve`, and the two ports of C's `detector demo`."""
