"""DFlash and DSpark: a few layers draft a whole block from mask tokens, and attend to the target's tapped states."""
