"""Every decision, as functions of a snapshot and the time. No I/O and no clock."""
