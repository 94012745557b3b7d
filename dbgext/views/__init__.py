"""Results as text, HTML, figures and widgets. No reasoning and no I/O. All that a rank supplies is escaped."""
