"""Acts on other processes: runs, attaches to and asks them."""
