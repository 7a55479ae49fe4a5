"""Reading what the machine hands over: variables, paths, text files and database URLs."""
