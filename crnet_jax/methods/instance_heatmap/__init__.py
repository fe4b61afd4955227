"""Instance-conditioned heatmaps: one set of keypoint heatmaps for each detected center."""
