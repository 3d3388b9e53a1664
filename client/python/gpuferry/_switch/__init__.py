"""The replacements that `_gpuferry_switch.py` puts into each library. Its table names them.

Each function here takes a library's original and returns its replacement. It raises NotImplementedError if
the library does not work as expected. These files are imported while the library is, so they import no other
one.
"""
