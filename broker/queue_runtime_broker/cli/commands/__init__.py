"""One module for each `qrt` command or group of commands."""
