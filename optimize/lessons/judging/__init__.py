"""Tests lessons on other photos, and keeps those that help."""
