"""The ablation studies: their rows, their training runs, and their tables and plots."""
