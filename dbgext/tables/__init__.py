"""Raw replies to DataFrames. Every quirk of a format or a backend ends here."""
