"""Training code that the methods share. The engine runs a training through the interfaces in `recipe.py`."""
