"""What the commands share: options, connections, input and output."""
