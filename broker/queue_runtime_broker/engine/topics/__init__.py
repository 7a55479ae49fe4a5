"""Topics: their subscriptions, and routing what is published to them."""
