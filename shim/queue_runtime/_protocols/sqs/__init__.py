"""What the SQS provider and the SQS front end of the broker must agree on."""
