"""What marey learns from the libraries that a program uses, without ever importing them."""
