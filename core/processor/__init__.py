"""The processor contract: the base class, its traits, and building one from a config."""
