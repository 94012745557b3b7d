"""What the ranks and the client share. Standard library only."""
