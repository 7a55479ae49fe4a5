"""What all front ends share: access keys, configuration and HTTP."""
