"""The command `rwrl-data`: arguments in, text out."""
