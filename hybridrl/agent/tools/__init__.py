"""Tools: verl's interface, the ways to declare one, and those that come with HybridRL."""
