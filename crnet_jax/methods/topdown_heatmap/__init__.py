"""Top-down: one heatmap for each keypoint of the instance in a crop (Xiao et al., 2018)."""
