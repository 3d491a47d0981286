"""Ready-made apps, written on `homebody.sdk` alone."""
