"""Scripts to read and to run, as `python -m examples.NAME`."""
