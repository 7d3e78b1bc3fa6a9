"""One file for each command. Its function is the public API.

Heavy libraries are imported inside the functions, so that a refused job is answered at once.
"""
