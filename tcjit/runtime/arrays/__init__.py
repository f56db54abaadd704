"""Arrays of any library, on any device, as plain descriptions of memory."""
