"""From settings to a plan. Nothing here needs data or torch."""
