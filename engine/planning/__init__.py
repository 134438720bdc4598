"""What is decided before any weight is read: the layer split, who sends to whom, and the KV cache's size."""
