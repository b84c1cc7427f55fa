"""What every recipe shares: flags, the run folder and interrupts."""
