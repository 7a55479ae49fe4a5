"""What AWS services share: the JSON and Query protocols, Signature Version 4, and errors."""
