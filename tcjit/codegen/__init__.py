"""From a program with sizes to kernels: fusion, schedule families, the loop IR and its printer."""
