"""The pytest plugin, the throwaway server that it shares with `qrt run`, and its controls."""
