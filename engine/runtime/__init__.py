"""Starts the ranks, loads them, and ends them together when one fails."""
