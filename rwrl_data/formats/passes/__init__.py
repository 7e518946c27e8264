"""Passes over a dataset, part by part, on any number of workers."""
