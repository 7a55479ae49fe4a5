"""One function for each command. Each reads a state, and returns events and a reply."""
