"""The protocol between the remote provider and the server's native front end."""
