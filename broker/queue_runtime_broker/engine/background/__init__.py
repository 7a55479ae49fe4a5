"""Work that no caller waits for: following, forwarding, snapshots and pruning."""
