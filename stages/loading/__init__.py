"""From a model's name to a backend's linear maps: its files, their tensors, and the loader."""
