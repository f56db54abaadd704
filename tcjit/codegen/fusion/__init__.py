"""Which definitions are stored, and which share a loop nest or a launch."""
