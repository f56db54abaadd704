"""From a bound program to pure definitions."""
