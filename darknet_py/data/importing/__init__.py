"""Reading a data set as another tool left it, for `init`.

A form of data set is one module in `forms/`, with a subclass of `form.Form`. `survey` lists a folder's files, `parts`
finds the split that they state, and `reading` picks the form and gathers the labels.
"""
