"""Bottom-up: keypoint heatmaps, grouped by tags (Newell et al., 2017)."""
