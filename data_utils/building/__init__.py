"""Build a token store: hash the files, tokenise them in parallel, and join the parts."""
