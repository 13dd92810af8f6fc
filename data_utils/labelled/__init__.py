"""A labelled task's rows: reading, splitting and de-duplicating them, and writing predictions."""
