"""What people read: the report and its charts, the comparison table, and examples."""
