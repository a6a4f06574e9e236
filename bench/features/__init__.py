"""The measurements of `wide.py`."""
