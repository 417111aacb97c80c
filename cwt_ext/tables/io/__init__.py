"""A file to columns of text, and a frame to CSV."""
