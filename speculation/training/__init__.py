"""What the methods' trainings share. The engine runs them, through the recipes of `recipe.py`."""
