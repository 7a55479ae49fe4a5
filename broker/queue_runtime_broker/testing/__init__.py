"""The test controls: reset, the clock, faults and what was sent.

A normal server never imports this package. `extension.py` has all that joins it to the server.
"""
