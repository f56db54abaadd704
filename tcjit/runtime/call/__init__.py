"""One call: its arguments, its device, and the general and the fast path."""
