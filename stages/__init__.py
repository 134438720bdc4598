"""A slice of a target model: families, loader, partition, layers, and the backends that compute them."""
