"""The contract as data: its snapshots, how they differ, and whether a plugin keeps to one."""
