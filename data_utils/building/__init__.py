"""Building a token store: hashing the files, sharing them among workers, and joining the parts."""
