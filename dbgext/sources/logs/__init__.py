"""From a log's bytes to the few lines that matter: `blocks`, then `sieve`. `reports` reads py-spy's and RAS's text."""
