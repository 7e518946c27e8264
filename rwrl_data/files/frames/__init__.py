"""Camera frames that stay as they are stored until they are needed. A codec is one module."""
