"""What a run keeps on disk: its folder, checkpoints and exports, and the check of a resume."""
