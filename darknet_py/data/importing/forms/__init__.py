"""A module for each form of data set that `init` takes. `form.Form` says what one must provide."""
