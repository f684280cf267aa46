"""Ways to run a network for inference. An engine takes a batch and gives what the heads receive."""
