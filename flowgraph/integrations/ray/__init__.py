"""Runs functions and local models on a Ray cluster."""
