"""Drafters and acceptance rules: which draft tokens to send next, and how to verify them."""
