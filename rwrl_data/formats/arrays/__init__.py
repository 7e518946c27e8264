"""What the formats share that are named arrays in HDF5, npz or a dict."""
