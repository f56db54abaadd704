"""What a kernel may use, and about how long it takes."""
