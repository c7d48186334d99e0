"""From a machine and a vocabulary to the int32 tables that the device reads."""
