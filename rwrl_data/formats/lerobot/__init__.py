"""LeRobot v2.0, v2.1 and v3.0: rows in Parquet, and cameras in MP4 files or in the rows."""
