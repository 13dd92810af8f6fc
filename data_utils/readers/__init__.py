"""Users' files as paragraphs or records."""
