"""Messages and transports between ranks. This is the only package that uses torch.distributed."""
