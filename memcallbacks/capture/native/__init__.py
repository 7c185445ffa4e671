"""Our own recorder: a C extension in `src/`, and what loads it, drives it and reads its records."""
