"""A store's text as documents, segments, examples and packed rows."""
