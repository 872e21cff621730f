"""The live page's files."""
