"""What generated source imports: the operations that Numba lacks, or gives other meanings than TC's."""
