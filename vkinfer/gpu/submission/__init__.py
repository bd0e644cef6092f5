"""Records commands, and submits them to the queue."""
