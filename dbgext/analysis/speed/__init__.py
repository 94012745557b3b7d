"""Where the time goes, in a job that moves."""
