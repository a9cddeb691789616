"""The types that users write and that Relight stores in the cluster."""
