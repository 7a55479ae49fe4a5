"""What a process remembers of a queue, and its form in a snapshot."""
