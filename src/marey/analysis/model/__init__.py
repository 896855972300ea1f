"""The one definition of each thing that answers are made of."""
