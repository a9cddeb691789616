"""The node agent. It reports facts about its own node, and decides nothing."""
