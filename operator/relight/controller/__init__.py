"""The operator: reads the cluster, asks the policy, and acts."""
