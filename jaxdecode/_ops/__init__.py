"""The stateless operations, a file each."""
