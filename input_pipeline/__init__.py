"""Dataset formats, evaluators, augmentation and the training data loader."""
