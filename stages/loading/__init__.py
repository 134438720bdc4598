"""Model loading: finds a model's files, reads their tensors, and builds a backend's linear maps from them."""
