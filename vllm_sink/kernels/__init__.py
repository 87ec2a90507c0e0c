"""Rotation and sink attention. Imports torch and Triton only."""
