"""Runs the archive that tests/pack-for-gpu makes. It needs only the standard library."""
