"""The web site and the PDF that `notes/build.py` makes."""
