"""Starting schedules for the tiled family."""
