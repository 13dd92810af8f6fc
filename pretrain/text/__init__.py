"""View a token store as documents, segments, examples and packed rows."""
