"""Recipes: a whole pipeline in one file, built once and found up to date after."""
