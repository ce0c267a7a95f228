"""The experts of a mixture, from unsorted tokens to their weighted sum."""
