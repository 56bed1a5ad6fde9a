"""BERT-large on Wikipedia."""
