"""How ranks ended."""
