"""Stores that grow."""
