"""Turns folders, tables and splits into a manifest."""
