"""Passes over traced ops."""
