"""What people read: the verdict, the model card, the report, and the tables of a study."""
