"""Amazon SNS, on the broker's topics."""
