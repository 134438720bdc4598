"""From what a user gives to a checked request, and from its tokens back to text."""
