"""Inside the rank. Standard library only, and torch once the job has imported it."""
