"""`memcallbacks run`, which tracks a script that was not edited.

The script runs under plain `python`, so it sees what it always sees. `site/sitecustomize.py` comes first on
its `PYTHONPATH`, and prepares that process and each Python process that it starts.
"""
