"""A recording's folder and files, apart from the events in them."""
