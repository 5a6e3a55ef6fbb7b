"""Pytrees in safetensors files."""
