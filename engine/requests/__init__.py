"""Turns a user's input into a checked request, and the request's tokens back into text."""
