"""Modules and tags."""
