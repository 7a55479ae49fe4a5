"""What the engine knows of AWS, so that any process can deliver to an SNS subscription."""
