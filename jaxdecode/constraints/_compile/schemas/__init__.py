"""From a JSON schema to a machine: `reader`, `terms`, `exclusion`, `values`, `builder`."""
