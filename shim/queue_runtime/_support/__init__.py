"""Reading environment variables, paths, text files and database URLs."""
