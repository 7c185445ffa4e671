"""The stored form of a run: schemas and files."""
