"""A whole detector as an object file, for programs in C."""
