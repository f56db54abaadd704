"""From generated source to machine code, through the disk cache."""
