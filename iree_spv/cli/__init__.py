"""The commands. Each module with a `main` is one; `common` has what they share."""
