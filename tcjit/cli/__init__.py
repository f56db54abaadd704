"""The `tcjit` command."""
