"""Serves a sentence encoder from one exported file, for every batch size and length."""
