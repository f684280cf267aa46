"""A network in the forms that other runtimes take. The engines and `conversion` both build on this."""
