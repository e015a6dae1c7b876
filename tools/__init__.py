"""Building, checking and publishing. Nothing here ships in the package."""
