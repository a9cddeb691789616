"""A drill on Kubernetes."""
