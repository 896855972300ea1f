"""Feeds the pages in `../viewer`: from one HTML file, from a local server, or in a notebook."""
