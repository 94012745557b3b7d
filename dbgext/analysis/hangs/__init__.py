"""Who waits for whom, and where that ends."""
