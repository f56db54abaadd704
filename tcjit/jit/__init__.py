"""A function, its options and winners, and the executables that are compiled for it."""
