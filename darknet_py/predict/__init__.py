"""Runs a model on pictures: `Detector`, `Classifier` and their results, the detect job with its sinks, and `bench`."""
