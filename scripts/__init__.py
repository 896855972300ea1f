"""Tools for working on marey. This file keeps an installed `scripts` from hiding them."""
