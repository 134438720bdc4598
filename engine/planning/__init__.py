"""Start-up decisions: the layer split, which rank sends to which, and the size of the KV cache."""
