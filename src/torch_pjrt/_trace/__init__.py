"""From ops on storages to programs: plans, the tape, where it is cut, and running what was cut."""
