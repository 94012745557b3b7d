"""What the other folders found, in the words of the user."""
