"""Carries out each job's schedule: it queues, launches and settles programs, and confines their failures."""
