"""Starting and supervising ranks. Nothing here imports pytest."""
