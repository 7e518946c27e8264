"""One module or folder for each format, and the base classes that they share."""
