"""The model of experience, and what every other layer shares."""
