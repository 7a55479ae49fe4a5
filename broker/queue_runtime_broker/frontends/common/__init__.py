"""What all front ends share: access keys, quotas, configuration and HTTP."""
