"""Running a plan: threads, host simulators, several hosts, saving and progress."""
