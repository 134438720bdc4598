"""Policies decide which drafts go into each packet, and when the drafter runs."""
