"""What the HTML reports are made of. Each is one file that needs no network, from a template in `templates/`.

Every list in a report is cut off and every picture is shrunk, so that it stays under 10 MB for any data set.
"""
