"""The compiler that turns a network into machine code for a CPU."""
