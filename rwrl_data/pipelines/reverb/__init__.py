"""Samples through a Reverb table."""
