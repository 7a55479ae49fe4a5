"""The provider's operations on an engine, for the embedded provider and the native front end."""
