"""Fetching the published sets."""
