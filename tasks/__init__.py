"""The stages: each reads the store, calls models and writes the store."""
