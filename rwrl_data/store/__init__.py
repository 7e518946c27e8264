"""Packed rows, and the loops that copy them in and out."""
