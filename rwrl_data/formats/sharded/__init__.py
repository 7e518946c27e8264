"""What the formats share that keep one episode in each TFRecord record."""
