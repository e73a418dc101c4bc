"""Keeping worker processes running: the parent, its children, and the channel between them."""
