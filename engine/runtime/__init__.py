"""Starts the ranks, loads their weights, and shuts them all down when one fails."""
